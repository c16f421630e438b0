"""A driver's own statistics, live or from saved `ethtool -S` output."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from paceline.telemetry.counters import Port

_LINE = re.compile(r"^[ \t]*(\S.{0,200}?):[ \t]+(\d{1,20})[ \t\r]*$", re.MULTILINE)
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
    totals = Counter[str]()  # AWS's ENA counts bytes only for each queue
    for counter, value in statistics:
        if of_a_queue := re.fullmatch(r"queue_\d+_([tr]x_bytes)", counter):
            totals[of_a_queue[1]] += value
    counters = _of_the_port(statistics)
    return replace(
        Port(device=name, counters={**totals, **counters}).with_traffic(), counters=counters
    )


def _of_the_port(statistics: Iterable[tuple[str, int]]) -> dict[str, int]:
    return {name: value for name, value in statistics if not _OF_ONE_QUEUE.match(name)}
