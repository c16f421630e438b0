"""What the store needs of a source of telemetry."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, Protocol, TypeVar

from paceline.wire.reports import NicAnomaly, PodReport

MAX_PROCESSES_A_POD = 64

View_co = TypeVar("View_co", covariant=True)


@dataclass(frozen=True, slots=True)
class Host:
    pod: str
    node: str


class Delivery(NamedTuple):
    """One pod's part of an agent's report, with what the agent says of the node."""

    report: PodReport
    anomalies: Sequence[NicAnomaly]
    host: Host
    at: datetime


class Source(Protocol[View_co]):
    """Holds one kind of a job's recent telemetry. Tenants write it, so its memory is bounded."""

    def add(self, delivery: Delivery) -> int:
        """Takes its own part, and returns how many items were malformed or over a limit."""

    def view(self, now: datetime) -> View_co:
        """What detectors read, on another thread. Later additions leave it unchanged."""

    def dump(self) -> dict[str, Any]:
        """Its fields of a recording's `GangSnapshot`. Later additions leave them unchanged."""

    def load(self, fields: dict[str, Any]) -> None:
        """Restores a new source from those fields, as JSON gives them back."""
