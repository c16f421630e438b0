"""One node's signs of trouble over the last few seconds.

Nodes read their counters at different moments. So when all links fail or recover together, one
node is always the first to show it, and one the last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from paceline.wire.reports import Symptom

_ALL_HAVE_READ, _REMEMBERED = timedelta(seconds=3), timedelta(seconds=10)


class _Sighting(NamedTuple):
    symptom: Symptom
    first: datetime
    last: datetime


@dataclass(frozen=True)
class NodeSymptoms:
    settled: tuple[Symptom, ...]
    """Those that it shows now, and has for long enough that any other node would too."""
    recent: tuple[Symptom, ...]


class SymptomLog:
    def __init__(self) -> None:
        self._sightings: dict[tuple[str, str], _Sighting] = {}
        self.reported_at: datetime | None = None

    def add(self, symptoms: Sequence[Symptom], now: datetime) -> None:
        known = {k: seen for k, seen in self._sightings.items() if now - seen.last <= _REMEMBERED}
        for symptom in symptoms:
            before = known.get(key := (symptom.port, symptom.counter))
            known[key] = _Sighting(symptom, before.first if before else now, now)
        self._sightings, self.reported_at = known, now

    def summary(self) -> NodeSymptoms:
        sightings = self._sightings.values()
        shown = (seen for seen in sightings if seen.last == self.reported_at)
        return NodeSymptoms(
            settled=tuple(s.symptom for s in shown if s.last - s.first >= _ALL_HAVE_READ),
            recent=tuple(seen.symptom for seen in sightings),
        )
