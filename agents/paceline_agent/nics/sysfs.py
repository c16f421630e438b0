"""RDMA ports, from /sys/class/infiniband."""

import re
from collections.abc import Iterator
from pathlib import Path

from paceline.telemetry.counters import Port

SYSFS, NET = Path("/sys/class/infiniband"), Path("/sys/class/net")

_NOT_A_COUNTER = {"lifespan"}


def rdma_ports(root: Path) -> Iterator[tuple[Port, list[str]]]:
    """Each with the interfaces whose statistics belong to it."""
    for device in _entries(root):
        for folder in _entries(device / "ports"):
            if folder.name.isdecimal():
                interfaces = [entry.name for entry in _entries(device / "device/net")]
                first_gids = _text(folder / "gid_attrs/ndevs/0")
                yield _port(device, folder), [first_gids] if first_gids else interfaces[:1]


def _port(device: Path, folder: Path) -> Port:
    sources = (
        device / "hw_counters",
        *(folder / f for f in ("hw_counters", "counters_ext", "counters")),
    )
    counters = {
        file.name: int(text) if re.fullmatch(r"[0-9]{1,20}", text := _text(file)) else None
        for source in sources
        for file in _entries(source)
        if file.name not in _NOT_A_COUNTER and not file.is_dir()
    }
    rate = re.match(r"(\d+(?:\.\d+)?) Gb/sec", _text(folder / "rate"))
    board = _text(device / "board_id")
    return Port(
        device=device.name,
        port=int(folder.name),
        model=board and f"{board} {_text(folder / 'link_layer')}",
        rate_gbps=float(rate[1]) if rate else None,
        counters=counters,
    ).with_traffic()


def bond_members(interface: str) -> list[str]:
    return _text(NET / interface / "bonding/slaves").split()


def _entries(folder: Path) -> list[Path]:
    """With mlx5_10 after mlx5_9."""
    try:
        return sorted(folder.iterdir(), key=lambda entry: (len(entry.name), entry.name))
    except OSError:
        return []


def _text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig", errors="replace").strip()
    except OSError:  # drivers answer EINVAL for what they do not support
        return ""
