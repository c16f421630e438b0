"""The network interfaces that a stream may use, best first."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from paceline_torch._c10d import address_towards_master

INTERFACES_ENV = "PACELINE_SOCKET_IFNAME"

_MOST = 8
_HOST_ONLY = (
    "lo",
    "docker",
    "virbr",
    "veth",
    "cni",
    "cilium",
    "flannel",
    "kube-",
    "nodelocal",
    "tunl",
)
_SIOCGIFADDR, _SIOCGIFNETMASK = 0x8915, 0x891B


class Interface(NamedTuple):
    name: str
    address: str
    network: str


def usable_interfaces() -> list[Interface]:
    """The one that the job's own transport takes comes first."""
    present = [found for _, name in socket.if_nameindex() if (found := _addressed(name))]
    own_address = address_towards_master()
    present.sort(key=lambda found: found.address != own_address)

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


def pair_up(
    own: Sequence[Interface], theirs: Sequence[Interface]
) -> list[tuple[Interface, Interface]]:
    """On a fabric of rails only like interfaces reach each other, so others are a last resort."""
    every = [(a, b) for a in own for b in theirs if (":" in a.address) == (":" in b.address)]
    pairs: list[tuple[Interface, Interface]] = []
    for a, b in sorted(every, key=lambda p: (p[0].network != p[1].network, p[0].name != p[1].name)):
        if all(a != used for used, _ in pairs) or all(b != used for _, used in pairs):
            pairs.append((a, b))
    return sorted(pairs, key=every.index)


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
