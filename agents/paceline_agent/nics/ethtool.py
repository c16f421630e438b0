"""A driver's own statistics, live or from saved `ethtool -S` output."""

import contextlib
import re
from collections.abc import Iterable

from paceline.telemetry.counters import Port

_LINE = re.compile(r"^\s*(\S.*?):\s+(\d{1,20})\s*$", re.MULTILINE)
_OF_ONE_QUEUE = re.compile(r"\[\d+\]|(rx|tx|ch)\d+_|(rx_|tx_)?queue[_-]\d+")


def driver_statistics(interface: str) -> dict[str, int]:
    """Empty if the driver has none."""
    from pyroute2.ethtool.ioctl import IoctlEthtool, NoSuchDevice, NotSupportedError

    with (
        contextlib.suppress(OSError, NoSuchDevice, NotSupportedError),
        contextlib.closing(IoctlEthtool(interface)) as ethtool,
    ):
        return _of_the_port(ethtool.get_statistics())
    return {}


def saved_port(name: str, text: str) -> Port:
    statistics = [(counter, int(value)) for counter, value in _LINE.findall(text)]
    counters = _of_the_port(statistics)

    def traffic(direction: str) -> int | None:
        # The wire's counters come first, since RDMA passes the kernel's by.
        for counter in (f"{direction}_bytes{suffix}" for suffix in ("_phy", ".nic", "")):
            if counter in counters:
                return counters[counter]
        by_queue = [n for c, n in statistics if re.fullmatch(rf"queue_\d+_{direction}_bytes", c)]
        return sum(by_queue) if by_queue else None

    return Port(device=name, tx_bytes=traffic("tx"), rx_bytes=traffic("rx"), counters=counters)


def _of_the_port(statistics: Iterable[tuple[str, int]]) -> dict[str, int]:
    return {name: value for name, value in statistics if not _OF_ONE_QUEUE.match(name)}
