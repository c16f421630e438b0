"""One node's signs of trouble over the last few seconds.

Nodes read their counters at different moments. So when all links fail or recover together, one
node is always the first to show it, and one the last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from paceline.wire.reports import NicAnomaly

_ALL_HAVE_READ, _REMEMBERED = timedelta(seconds=3), timedelta(seconds=10)


class Sighting(NamedTuple):
    anomaly: NicAnomaly
    first: datetime
    last: datetime


@dataclass(frozen=True)
class NodeAnomalies:
    settled: tuple[NicAnomaly, ...]
    """Those that it shows now, and has for long enough that any other node would too."""
    recent: tuple[NicAnomaly, ...]


@dataclass
class AnomalyLog:
    sightings: tuple[Sighting, ...] = ()
    reported_at: datetime | None = None

    def add(self, anomalies: Sequence[NicAnomaly], now: datetime) -> None:
        self.reported_at = now
        if not (anomalies or self.sightings):
            return
        recent = (seen for seen in self.sightings if now - seen.last <= _REMEMBERED)
        known = {(seen.anomaly.port, seen.anomaly.counter): seen for seen in recent}
        for anomaly in anomalies:
            before = known.get(key := (anomaly.port, anomaly.counter))
            known[key] = Sighting(anomaly, before.first if before else now, now)
        self.sightings = tuple(known.values())

    def summary(self) -> NodeAnomalies:
        shown = (seen for seen in self.sightings if seen.last == self.reported_at)
        return NodeAnomalies(
            settled=tuple(s.anomaly for s in shown if s.last - s.first >= _ALL_HAVE_READ),
            recent=tuple(seen.anomaly for seen in self.sightings),
        )
