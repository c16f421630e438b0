"""What the detector finds."""

from dataclasses import dataclass

from paceline.api.diagnosis import FindingKind, Loss
from paceline.telemetry.nccl.operations import Process
from paceline.telemetry.timeline import OperationSeries


@dataclass(frozen=True)
class Span:
    """Columns of a timeline, with `stop` not included."""

    start: int
    stop: int

    @property
    def columns(self) -> slice:
        return slice(self.start, self.stop)

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.stop and other.start < self.stop


@dataclass(frozen=True, kw_only=True)
class Fault:
    kind: FindingKind
    processes: tuple[Process, ...] = ()
    """The late ones; or a link's sender, then its receiver. Empty when the place is unknown."""
    likely: bool = False
    """The place rests on evidence too weak to act on."""
    port: str | None = None
    loss: Loss | None = None
    span: Span | None = None
    ended: bool = False
    cost_ms: float
    evidence: str
    involved_hosts: frozenset[str] = frozenset()
    """All that take part in the slow operations."""

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(process.host for process in self.processes))


def describe(series: OperationSeries) -> str:
    size = f" of {size_text(series.size_bytes)}" if series.size_bytes else ""
    among = "" if series.is_p2p else f" among {series.ranks} ranks"
    if series.is_wait:
        return f"{series.operation} in process group {series.group[0]} ({series.ranks} ranks)"
    return f"{series.operation}{size}{among}"


def size_text(size_bytes: float) -> str:
    for unit in "B", "KiB", "MiB":
        if size_bytes < 1024:
            return f"{size_bytes:.4g} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.4g} GiB"
