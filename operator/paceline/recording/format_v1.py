"""Version 1 of the recording format: gzip, holding one JSON object a line, tagged by its `entry`.

A recording is a run of segments. Each begins with Start, Memory, State and Setting, and so can be
read without those before it. What follows is in the order in which the operator met it.

Users keep recordings, so no name here may change, and a new field needs a default. The operator's
own types are free to change, and so none of them appears here. The wire formats are stable already.
"""

from datetime import datetime

import msgspec

from paceline.api.base import Manifest
from paceline.wire.links import Use
from paceline.wire.reconnect import NO_DRAWS, ReconnectRecord
from paceline.wire.records import (
    FIRST_CAPABILITIES,
    Delegation,
    DirectiveState,
    Heartbeat,
    ReductionRecord,
)
from paceline.wire.reports import NicAnomaly, PodReport, ProcessReport, StreamReport

VERSION = 1

_Times = tuple[float, ...]
_Stream = tuple[str, int, str, str, int, int, int, str, int, str]


class Host(msgspec.Struct):
    pod: str
    node: str


class Problem(msgspec.Struct, omit_defaults=True):
    microbatches: int
    forward_ms: _Times
    backward_ms: _Times
    weight_ms: _Times
    link_delay_ms: _Times
    link_gap_ms: tuple[tuple[float, float], ...]
    max_activations: tuple[int, ...]
    stage_ranks: tuple[int, ...] = ()


class Replica(msgspec.Struct, omit_defaults=True):
    ranks: tuple[int, ...]
    measured: Problem
    wait_ms: _Times
    delegation: tuple[Delegation, ...]
    synchronized: tuple[int, ...] = ()
    late_receives: bool = False
    stall_ms: _Times = ()


class PipelineStep(msgspec.Struct):
    replicas: tuple[Replica, ...]
    order: tuple[str, ...]
    own_order: tuple[str, ...]


class BatchStep(msgspec.Struct):
    sizes: tuple[int, ...]
    lockstep: bool
    obstacle: str
    rebalanced: bool
    slowness: _Times
    compute_ms: float


class SlowLink(msgspec.Struct, omit_defaults=True):
    ranks: tuple[int, int]
    ring_nodes: int
    mbps: float
    step_ms: float
    group: str = ""
    use: Use = "ring"
    has_trees: bool = False
    usual_mbps: float | None = None
    stands_out: bool = False


class TroubledLink(msgspec.Struct, omit_defaults=True):
    ranks: tuple[int, int]
    group: str
    use: Use
    connections: int
    slow_connections: int
    step_ms: float = 0.0
    rate_share: float = 1.0


class ProbeResult(msgspec.Struct, omit_defaults=True):
    time: int
    usual_mbps: float
    least_mbps: float
    usual_ms: float
    multipath_ms: float | None
    is_troubled: bool
    slow_links: tuple[SlowLink, ...]
    troubled_links: tuple[TroubledLink, ...] = ()


class CollectivesStep(msgspec.Struct, omit_defaults=True):
    obstacle: str = ""
    keeps_bits: bool = False
    unmovable: tuple[tuple[str, str], ...] = ()
    is_reducible: bool = False
    was_aided: bool = False
    multipath: bool = False
    avoided_links: tuple[tuple[int, int], ...] = ()
    probed: int = 0
    probe: ProbeResult | None = None
    reconnect: ReconnectRecord = NO_DRAWS


class Step(msgspec.Struct, omit_defaults=True):
    number: int
    ranks: int
    duration_ms: float
    directive: DirectiveState
    pipeline: PipelineStep | None
    cannot_replan: str
    reduction: ReductionRecord | None
    capabilities: tuple[str, ...] = FIRST_CAPABILITIES
    batch: BatchStep | None = None
    collectives: CollectivesStep | None = None


class HeardStep(msgspec.Struct):
    step: Step
    run: str
    at: datetime
    hosts: dict[int, Host] | None = None


class HeardPulse(msgspec.Struct):
    pulse: Heartbeat
    host: Host
    at: datetime
    held_gil_at: datetime | None = None
    is_gone: bool = False


class AnomalyLog(msgspec.Struct):
    sightings: tuple[tuple[NicAnomaly, datetime, datetime], ...] = ()
    reported_at: datetime | None = None


class Matching(msgspec.Struct):
    """Which step the ranks have said to end at each position."""

    numbers: dict[str, tuple[tuple[int, int], ...]] = {}
    last_step: int = -1
    last_disputed: int | None = None


class GangSnapshot(msgspec.Struct, kw_only=True):
    """The fields of every source but the steps."""

    sums: tuple[ProcessReport, ...] = ()
    lost: dict[str, datetime] = {}
    hosts: dict[str, Host] = {}
    pulses: tuple[HeardPulse, ...] = ()
    waits: tuple[ProcessReport, ...] = ()
    """With each rank in place of a pid."""
    matching: Matching = msgspec.field(default_factory=Matching)
    judged: tuple[tuple[tuple[str, int], int], ...] = ()
    heard: dict[str, datetime] = {}
    symptoms: tuple[tuple[Host, AnomalyLog], ...] = ()

    # The first release wrote these in place of `sums`, `waits` and `judged`.
    operations: tuple[StreamReport, ...] = ()
    steps: tuple[tuple[int, _Times], ...] = ()
    new_operations: tuple[tuple[_Stream, int], ...] = ()
    new_steps: int = 0


class _Entry(msgspec.Struct, tag_field="entry", tag=True, frozen=True, omit_defaults=True):
    pass


class Start(_Entry, frozen=True):
    version: int
    written_by: str = ""


class Memory(_Entry, frozen=True):
    """The telemetry that the operator holds. It is empty after a restart."""

    steps: tuple[HeardStep, ...]
    gang: GangSnapshot


class Stepped(_Entry, frozen=True):
    heard: HeardStep


class Reported(_Entry, frozen=True):
    at: datetime
    host: Host
    report: PodReport
    symptoms: tuple[NicAnomaly, ...] = ()


class State(_Entry, frozen=True):
    """The stored objects, when they are not as the last pass left them: an approval, say."""

    job: Manifest
    remediations: list[Manifest]


class Setting(_Entry, frozen=True):
    """What surrounds the job, when it has changed."""

    circumstances: Manifest
    policy: Manifest | None = None
    placement: Manifest | None = None


class Turn(_Entry, frozen=True):
    """One pass of the engine."""

    at: datetime


class Outcome(_Entry, frozen=True):
    """What the last pass decided, and its findings if they changed. It is no input."""

    decisions: list[Manifest]
    findings: list[Manifest]


Entry = Start | Memory | Stepped | Reported | State | Setting | Turn | Outcome
