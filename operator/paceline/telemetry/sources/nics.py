"""Each node's NIC anomalies over the last few seconds.

Nodes read their counters at different moments. So when all links fail or recover together, one
node is always the first to show it, and one the last.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from msgspec import convert

from paceline.telemetry.sources.base import Delivery, Host
from paceline.wire.reports import NicAnomaly

_AGENT_SILENCE = timedelta(seconds=10)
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


@dataclass(frozen=True, slots=True)
class _NodeLog:
    sightings: tuple[Sighting, ...]
    reported_at: datetime

    def summary(self) -> NodeAnomalies:
        shown = (seen for seen in self.sightings if seen.last == self.reported_at)
        return NodeAnomalies(
            settled=tuple(s.anomaly for s in shown if s.last - s.first >= _ALL_HAVE_READ),
            recent=tuple(seen.anomaly for seen in self.sightings),
        )


class NicSource:
    def __init__(self) -> None:
        self._logs: dict[Host, _NodeLog] = {}

    def add(self, delivery: Delivery) -> int:
        _, anomalies, host, now = delivery
        sightings = log.sightings if (log := self._logs.get(host)) else ()
        if anomalies or sightings:
            recent = (seen for seen in sightings if now - seen.last <= _REMEMBERED)
            known = {(seen.anomaly.port, seen.anomaly.counter): seen for seen in recent}
            for anomaly in anomalies:
                before = known.get(key := (anomaly.port, anomaly.counter))
                known[key] = Sighting(anomaly, before.first if before else now, now)
            sightings = tuple(known.values())
        self._logs[host] = _NodeLog(sightings, now)
        return 0

    def view(self, now: datetime) -> Mapping[Host, NodeAnomalies]:
        """Only for the pods whose agents are reporting."""
        logs = self._logs.items()
        return {
            host: log.summary() for host, log in logs if now - log.reported_at <= _AGENT_SILENCE
        }

    def dump(self) -> dict[str, Any]:
        return {"symptoms": list(self._logs.items())}

    def load(self, fields: dict[str, Any]) -> None:
        self._logs = dict(convert(fields["symptoms"], list[tuple[Host, _NodeLog]]))
