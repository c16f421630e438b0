"""What each uplink carries."""

import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path as File

from paceline.api.fabric import Path
from paceline.wire.paths import UplinkLoad

_READINGS_KEPT = 3
_RECEIVED, _SENT = 0, 8  # columns of bytes


class LoadMeter:
    def __init__(self) -> None:
        self._readings: deque[tuple[float, dict[str, list[str]]]] = deque(maxlen=_READINGS_KEPT)

    def loads(self, paths: Sequence[Path]) -> tuple[UplinkLoad, ...]:
        rows = (line.rpartition(":") for line in File("/proc/net/dev").read_text().splitlines())
        now, counters = time.monotonic(), {name.strip(): row.split() for name, _, row in rows}
        self._readings.append((now, counters))
        then, before = self._readings[0]

        def mbps(uplink: str, column: int) -> float:
            carried = int(counters[uplink][column]) - int(before[uplink][column])
            return round(max(0, carried) * 8 / (now - then) / 1e6, 1)

        return tuple(
            UplinkLoad(path=p.name, sent_mbps=mbps(up, _SENT), received_mbps=mbps(up, _RECEIVED))
            for p in paths
            if now > then and (up := p.uplink) and up in counters and up in before
        )
