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


class Sighting(NamedTuple):
    symptom: Symptom
    first: datetime
    last: datetime


@dataclass(frozen=True)
class NodeSymptoms:
    settled: tuple[Symptom, ...]
    """Those that it shows now, and has for long enough that any other node would too."""
    recent: tuple[Symptom, ...]


@dataclass
class SymptomLog:
    sightings: tuple[Sighting, ...] = ()
    reported_at: datetime | None = None

    def add(self, symptoms: Sequence[Symptom], now: datetime) -> None:
        self.reported_at = now
        if not (symptoms or self.sightings):
            return
        recent = (seen for seen in self.sightings if now - seen.last <= _REMEMBERED)
        known = {(seen.symptom.port, seen.symptom.counter): seen for seen in recent}
        for symptom in symptoms:
            before = known.get(key := (symptom.port, symptom.counter))
            known[key] = Sighting(symptom, before.first if before else now, now)
        self.sightings = tuple(known.values())

    def summary(self) -> NodeSymptoms:
        shown = (seen for seen in self.sightings if seen.last == self.reported_at)
        return NodeSymptoms(
            settled=tuple(s.symptom for s in shown if s.last - s.first >= _ALL_HAVE_READ),
            recent=tuple(seen.symptom for seen in self.sightings),
        )
