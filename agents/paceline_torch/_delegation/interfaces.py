"""The network interfaces that delegated transfers may use, best first."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path
from typing import NamedTuple

INTERFACES_ENV = "PACELINE_SOCKET_IFNAME"

_MOST = 8
_HOST_ONLY = "lo", "docker", "virbr", "veth"
_SIOCGIFADDR, _SIOCGIFNETMASK = 0x8915, 0x891B


class Interface(NamedTuple):
    name: str
    address: str
    network: str


def usable_interfaces() -> list[Interface]:
    """The direct transport's own come first, so that delegating leaves a link on its path."""
    present = [found for _, name in socket.if_nameindex() if (found := _addressed(name))]

    def named(variable: str) -> list[Interface]:
        """NCCL's syntax: prefixes, or whole names after `=`. A list after `^` names none."""
        text = os.environ.get(variable, "")
        matches = str.__eq__ if text.startswith("=") else str.startswith
        wanted = [] if text.startswith("^") else filter(None, text.lstrip("=").split(","))
        return [found for name in wanted for found in present if matches(found.name, name.strip())]

    if os.environ.get(INTERFACES_ENV):
        chosen = named(INTERFACES_ENV)
    else:
        chosen = named("NCCL_SOCKET_IFNAME") + named("GLOO_SOCKET_IFNAME")
        if not chosen or chosen[0].name != "lo":
            chosen += [found for found in present if not found.name.startswith(_HOST_ONLY)]
        chosen = chosen or [found for found in present if found.name == "lo"]
    return list(dict.fromkeys(chosen))[:_MOST]


def _addressed(name: str) -> Interface | None:
    if text := _ipv4(name) or _ipv6(name):
        parsed = ipaddress.ip_interface(text)
        return Interface(name, str(parsed.ip), str(parsed.network))
    return None


def _ipv4(name: str) -> str | None:
    request = struct.pack("256s", name.encode())
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        answers = (fcntl.ioctl(probe, ask, request) for ask in (_SIOCGIFADDR, _SIOCGIFNETMASK))
        return "/".join(socket.inet_ntoa(answer[20:24]) for answer in answers)
    return None


def _ipv6(name: str) -> str | None:
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            address, _, prefix, scope, _, owner = line.split()
            if owner == name and scope == "00":  # global
                return f"{ipaddress.IPv6Address(int(address, 16))}/{int(prefix, 16)}"
    return None
