"""Agent to operator: the latest steps of one node's pods. The token names the node."""

from dataclasses import dataclass
from typing import Literal

from paceline.wire.paths import PathReport
from paceline.wire.records import Heartbeat, StepRecord

REPORT_PERIOD_S = 2.0
MAX_REPORT_BYTES = 1024 * 1024
MAX_INTERFACES = 64
MAX_REPORTS_A_SECOND = 10
"""From one node."""


@dataclass(frozen=True, kw_only=True)
class StreamReport:
    """What Inspector logged of one kind of operation, on one rank of one communicator."""

    stream: tuple[str, int, str, str, int, int, int, str, int]
    columns: tuple[tuple[int, ...], ...]


@dataclass(frozen=True, kw_only=True)
class ProcessReport:
    """What Inspector logged of one process, summed by step. Tables are given row after row."""

    host: str
    pid: int
    cadence: str = ""
    steps: tuple[int, ...] = ()
    streams: tuple[tuple[tuple[str, str, int, int, int, str, int], tuple[int, ...]], ...] = ()
    lost: int = 0
    """Records that were dropped on the node since the last report."""


@dataclass(frozen=True, kw_only=True)
class NicAnomaly:
    """A sign of trouble on a port that carries traffic."""

    port: str
    trouble: str
    counter: str
    per_second: float
    evidence: str


@dataclass(frozen=True, kw_only=True)
class PodReport:
    pod_uid: str
    """Taken from the volume's path, which the pod cannot choose."""
    records: tuple[StepRecord, ...] = ()
    pulses: tuple[Heartbeat, ...] = ()
    gil_holders: tuple[int, ...] = ()
    """Ranks that send no heartbeat, though their processes run."""
    gone_ranks: tuple[int, ...] = ()
    """Those whose processes have ended without saying so."""
    sums: tuple[ProcessReport, ...] = ()
    operations: tuple[StreamReport, ...] = ()
    """The first release's agent sends these in place of sums."""


@dataclass(frozen=True, kw_only=True)
class Report:
    version: Literal[1] = 1
    pods: tuple[PodReport, ...]
    """Every training pod, also a silent one."""
    symptoms: tuple[NicAnomaly, ...] = ()
    paths: PathReport | None = None
    """From a node that a Fabric names."""
    interfaces: tuple[str, ...] = ()
    """The node's own, now and then, so that a Fabric can be checked before it is applied."""


Symptom = NicAnomaly  # its name in the first release
