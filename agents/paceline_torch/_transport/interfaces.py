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


def usable_interfaces(backend: str = "gloo") -> list[Interface]:
    """The interfaces that may carry the data of a job on that backend, with its own first."""
    setting, present = os.environ.get(INTERFACES_ENV, ""), _present()
    if not setting or setting.startswith("^"):
        allowed = interfaces_of_job(backend)
        present = _by_default(present) if allowed is None else allowed
    return (_select(present, setting) if setting else present)[:_MOST]


def interfaces_of_job(backend: str) -> list[Interface] | None:
    """The interfaces to which the job confines itself, or None if it names none.

    The backend's own variable decides. Where that is unset, the other backend's does.
    """
    for_nccl, for_gloo = os.environ.get("NCCL_SOCKET_IFNAME"), os.environ.get("GLOO_SOCKET_IFNAME")
    if for_nccl and (backend == "nccl" or not for_gloo):
        chosen = _select(_present(), for_nccl)
        return _by_default(chosen) if for_nccl.startswith("^") else chosen
    return _select(_present(), f"={for_gloo}") if for_gloo else None


def ruled_out_towards(host: str, backend: str) -> str | None:
    """The interface by which the kernel would reach the host, if the job has ruled that out."""
    allowed = interfaces_of_job(backend)
    if allowed is None:
        return None
    allowed += usable_interfaces(backend)
    address = address_towards(host)
    taken = (each for each in _present() if each.address == address and each not in allowed)
    return next((each.name for each in taken), None)


def address_towards(host: str) -> str | None:
    """Connecting a datagram socket sends nothing. It only asks the kernel for the route."""
    with contextlib.suppress(OSError):
        for family, kind, *_, address in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
    return None


def address_towards_master() -> str | None:
    return address_towards(os.environ.get("MASTER_ADDR", ""))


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


def _present() -> list[Interface]:
    """All interfaces with an address. The one that leads to the job's master comes first."""
    present = [found for _, name in socket.if_nameindex() if (found := _addressed(name))]
    own_address = address_towards_master()
    return sorted(present, key=lambda found: found.address != own_address)


def _by_default(interfaces: list[Interface]) -> list[Interface]:
    """Those that lead off the host, or else the loopback."""
    outward = [each for each in interfaces if not each.name.startswith(_HOST_ONLY)]
    return outward or [each for each in interfaces if each.name == "lo"]


def _select(interfaces: list[Interface], setting: str) -> list[Interface]:
    """Applies NCCL's syntax: prefixes, or whole names after `=`, and all others after `^`."""
    names = setting.removeprefix("^")
    matches = str.__eq__ if names.startswith("=") else str.startswith
    wanted = filter(None, map(str.strip, names.removeprefix("=").split(",")))
    named = [each for name in wanted for each in interfaces if matches(each.name, name)]
    if setting.startswith("^"):
        return [each for each in interfaces if each not in named]
    return list(dict.fromkeys(named))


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
