"""What this rank's network makes of fresh connections."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from paceline_torch._transport.interfaces import usable_interfaces

_IP_OVER_INFINIBAND = "32"
"""ARPHRD_INFINIBAND, as an interface's `type` gives it."""
_LEAST_NCCL_CHANNELS = 2
_MOST_QUEUE_PAIRS = 128


def is_on_infiniband(backend: str, root: Path = Path("/")) -> bool:
    """Whether the job's traffic goes over InfiniBand, whose switches route by address alone."""
    if backend == "nccl" and (link_layers := set(_nccl_link_layers(root))):
        return "InfiniBand" in link_layers
    own = usable_interfaces(backend)[:1]
    types = (_read(root / "sys/class/net" / interface.name / "type") for interface in own)
    return _IP_OVER_INFINIBAND in types


def connections_a_link(backend: str) -> int:
    """The least number of connections between two neighbours. The slowest sets the pace."""
    if backend != "nccl":
        return 1
    setting = os.environ.get("NCCL_IB_QPS_PER_CONNECTION", "")
    queue_pairs = int(setting) if setting.isdecimal() else 1
    return _LEAST_NCCL_CHANNELS * min(max(queue_pairs, 1), _MOST_QUEUE_PAIRS)


def _nccl_link_layers(root: Path) -> Iterator[str]:
    """The link layer of each RDMA port that NCCL may use."""
    is_turned_off = os.environ.get("NCCL_IB_DISABLE") == "1"
    is_on_sockets = os.environ.get("NCCL_NET", "").lower() == "socket"
    with suppress(OSError):
        # A pod sees its node's ports in sysfs even if it has not been given the devices.
        if is_turned_off or is_on_sockets or not (root / "dev/infiniband").is_dir():
            return
        for port in root.glob("sys/class/infiniband/*/ports/*"):
            device = port.parent.parent.name
            if _read(port / "state").endswith("ACTIVE") and _is_allowed(device, port.name):
                yield _read(port / "link_layer")


def _is_allowed(device: str, port: str) -> bool:
    """Applies `NCCL_IB_HCA`: prefixes, or whole names after `=`, and all others after `^`."""
    setting = os.environ.get("NCCL_IB_HCA", "")
    entries = setting.removeprefix("^")
    matches = str.__eq__ if entries.startswith("=") else str.startswith

    def is_named_by(entry: str) -> bool:
        name, _, number = entry.partition(":")
        return matches(device, name) and number in ("", port)

    if not (listed := list(filter(None, entries.removeprefix("=").split(",")))):
        return True
    return any(map(is_named_by, listed)) != setting.startswith("^")


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
