"""Process to agent: one JSON line for each rank and training step.

Every record stands alone, so a reader may start anywhere and lose any line. Records hold
durations, each taken on one host's clock. No timestamp is compared with another host's.
"""

import json
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from paceline.wire.links import Link
from paceline.wire.reconnect import NO_DRAWS, ReconnectRecord

MAX_RECORD_BYTES = 16 * 1024
MAX_TEXT_LENGTH = 256
MAX_STAGES = 64
MAX_MICROBATCHES = 512
MAX_LINK_SAMPLES = 16
MAX_BUCKET_SAMPLES = 32
MAX_PIECE_SIZES = 32
MAX_COUNT, MAX_SAMPLES = 2**53, 2**24
MAX_WAITS, MAX_PROGRESS, MAX_POSITIONS = 64, 128, 4
MAX_LINKS, MAX_AVOIDED_LINKS = 32, 16
MAX_INSTRUCTIONS = 32
MAX_ROUTED_GROUPS = 8
"""Of one rank."""

TRANSFERS = "send and recv"
"""The one operation under which a group's transfers are timed."""

KEEPS_BITS = "the job asks for deterministic algorithms, and another route would change its bits"
"""Why a job that `keeps_bits` is declined."""

FIRST_CAPABILITIES = "delegated_links", "pipeline_order", "reduction"
"""Those of a rank that reports none."""

_MAX_CAPABILITIES = 32
_MAX_ORDER_LENGTH = len("63F63B63W") * MAX_MICROBATCHES
_MAX_MBPS = 10**9
_MAX_MS = 7 * 24 * 3600 * 1000

Delegation = Literal["Off", "On", "Unreachable", "FailedOver"]
"""A link that is `Unreachable` stays direct, and one that has `FailedOver` stays delegated."""

ReductionMode = Literal["ring", "aggregator", "collnet"]


def _check_range(name: str, low: float, high: float, *values: float) -> None:
    for value in values:
        if not low <= value <= high:  # written so that NaN fails
            raise ValueError(f"{name} must be from {low} to {high}, not {value}")


@dataclass(frozen=True, kw_only=True)
class LinkEnd:
    """The first transfers over one link, from the start of this end's step."""

    sent_ms: tuple[float, ...]
    arrived_ms: tuple[float, ...]
    posted_ms: tuple[float, ...] = ()
    """When each receive was posted. The first release sends `round_trip_ms` in its place."""

    def __post_init__(self) -> None:
        _check_range("link samples", 1, MAX_LINK_SAMPLES, len(self.sent_ms), len(self.arrived_ms))
        _check_range("times", -_MAX_MS, _MAX_MS, *self.sent_ms, *self.arrived_ms, *self.posted_ms)


@dataclass(frozen=True, kw_only=True)
class StageRecord:
    """What one rank of a pipeline did in one step."""

    replica: int = 0
    """Which of the job's pipelines, under data parallelism."""
    index: int
    stages: int
    """The pipeline's ranks. Each begins with the stage of its own index."""
    microbatches: int
    max_activations: int
    peak_activations: int
    order: str
    """The operations as they ran."""
    own_order: str
    """What the stage runs when no directive says otherwise."""

    forward_ms: float
    backward_ms: float
    weight_ms: float
    """The typical time of each operation, waiting excluded. W's is 0 if backward is whole."""
    later_stages_ms: tuple[tuple[float, float, float], ...] = ()
    """The same three for each of the rank's other stages."""
    wait_ms: float
    """The whole step's waiting for tensors."""
    synchronized: bool = False
    """Its operations hold collectives, as under tensor parallelism, and so may wait for a peer."""
    stall_ms: float | None = None
    """How much of a microbatch's operations is such waiting. None if that was not timed."""

    # All stages sample the same microbatches, so neighbours' values pair up by position.
    round_trip_ms: tuple[float, ...] = ()
    """From sending an activation to the arrival of its gradient."""
    turnaround_ms: tuple[float, ...] = ()
    """From the arrival of an activation to sending its gradient."""
    receive_ms: tuple[float, ...] = ()
    """From being ready for an activation to its arrival."""

    upstream: LinkEnd | None = None
    downstream: LinkEnd | None = None
    delegation: Delegation = "Off"
    """Of the link to the next stage."""

    def __post_init__(self) -> None:
        _check_range("replica", 0, MAX_COUNT, self.replica)
        _check_range("stages", 2, MAX_STAGES, self.stages)
        _check_range("index", 0, self.stages - 1, self.index)
        _check_range("microbatches", 1, MAX_MICROBATCHES, self.microbatches)
        _check_range("max_activations", 1, MAX_COUNT, self.max_activations)
        _check_range("order length", 0, _MAX_ORDER_LENGTH, len(self.order), len(self.own_order))
        _check_range("later stages", 0, MAX_STAGES // 2 - 1, len(self.later_stages_ms))
        later = (ms for stage in self.later_stages_ms for ms in stage)
        links = self.round_trip_ms, self.turnaround_ms, self.receive_ms
        _check_range("link samples", 0, MAX_LINK_SAMPLES, *map(len, links))
        times = self.forward_ms, self.backward_ms, self.weight_ms, self.wait_ms, *later
        _check_range("durations", 0, _MAX_MS, *times, *(ms for link in links for ms in link))
        _check_range("stall_ms", 0, _MAX_MS, self.stall_ms or 0)


@dataclass(frozen=True, kw_only=True)
class ReductionRecord:
    """How one rank's gradients were averaged in one step."""

    mode: ReductionMode = "ring"
    """What the directive in force asks for."""
    trial: bool = False
    """This step ran on the ring all the same, for comparison."""
    lost: bool = False
    """It has been given up, and the ring stands in until the next directive."""
    why_lost: str = ""
    redone: int = 0
    """Buckets that had to be done again on the ring."""

    nodes: int
    ranks: int = 0
    """Of the process group. 0 stands for all of the job's."""
    is_ddp: bool = True
    """If not, each all-reduce of the group that has most counts as a bucket."""
    stall_ms: float | None = None
    """How long computing stood still in the step, for any group."""
    bits: int
    has_collnet: bool = False
    """Whether CollNet is worth a try: this NCCL can prove it, and no proof has failed."""
    fits_fixed_point: bool = True
    latency_ms: float | None = None
    """Of an all-reduce of one value between the nodes."""

    buckets: int
    values: int
    # One entry a bucket, or a run of buckets if they are many. Times are from the step's start.
    bucket_bytes: tuple[int, ...]
    ready_ms: tuple[float, ...]
    done_ms: tuple[float, ...]

    def __post_init__(self) -> None:
        samples = len(self.bucket_bytes)
        _check_range("bucket samples", 1, MAX_BUCKET_SAMPLES, samples)
        _check_range("bucket times", samples, samples, len(self.ready_ms), len(self.done_ms))
        counts = self.nodes, self.buckets, self.values, sum(self.bucket_bytes)
        _check_range("counts", 1, MAX_COUNT, *counts)
        _check_range("counts", 0, MAX_COUNT, self.ranks, self.redone, *self.bucket_bytes)
        _check_range("stall_ms", 0, _MAX_MS, self.stall_ms or 0)
        _check_range("bits", 16, 32, self.bits)
        _check_range("times", 0, _MAX_MS, self.latency_ms or 0, *self.ready_ms, *self.done_ms)
        _check_range("text length", 0, MAX_TEXT_LENGTH, len(self.why_lost))

    @property
    def exposed_ms(self) -> float:
        """The wait that no computation hides. DDP's comes after its last gradient."""
        if not self.is_ddp and self.stall_ms is not None:
            return min(self.stall_ms, self.busy_ms)
        return max(0.0, max(self.done_ms) - self.ready_ms[-1])

    @property
    def busy_ms(self) -> float:
        """For how long any bucket was under way."""
        total = until = 0.0
        for ready, done in zip(self.ready_ms, self.done_ms, strict=True):
            total, until = total + max(0.0, done - max(ready, until)), max(until, done)
        return max(total, 0.001)


@dataclass(frozen=True, kw_only=True)
class BatchRecord:
    """What one rank has loaded and run in one step, in a job that lets its samples be moved."""

    sizes: tuple[int, ...]
    """The samples in each microbatch that it loaded. 1 for each, if they cannot be cut."""
    lockstep: bool
    """Every forward pass may hold collectives, so all ranks must run equally many."""
    obstacle: str = ""
    """Why its samples cannot be moved."""
    slow_ranks: int = 0
    """How many the directive in force names."""
    pieces: tuple[tuple[int, int, float], ...] = ()
    """For each size that it ran: how many, and their time less waits. Empty if it was not timed."""

    def __post_init__(self) -> None:
        _check_range("microbatches", 0, MAX_MICROBATCHES, len(self.sizes))
        _check_range("piece sizes", 0, MAX_PIECE_SIZES, len(self.pieces))
        counts = (number for size, count, _ in self.pieces for number in (size, count))
        _check_range("counts", 1, MAX_SAMPLES, *self.sizes, *counts)
        _check_range("times", 0, _MAX_MS, *(ms for _, _, ms in self.pieces))
        _check_range("text length", 0, MAX_TEXT_LENGTH, len(self.obstacle))


@dataclass(frozen=True, kw_only=True)
class CollectivesRecord:
    """Which way a rank's collectives went in one step."""

    obstacle: str = ""
    """Why the job can be neither probed nor rerouted."""
    keeps_bits: bool = False
    """The job asks for deterministic algorithms, so its sums must keep their order."""
    unmovable: tuple[tuple[str, str], ...] = ()
    """Each process group that can take no other route, with the reason. It can be probed."""
    is_reducible: bool = False
    """The job is one DDP model over all ranks, or it could try CollNet."""
    was_aided: bool = False
    """A remedy is in force, or has been."""
    multipath: bool = False
    avoided_links: tuple[tuple[int, int], ...] = ()
    probe: int = 0
    """The time of the last request that was answered, and what was found."""
    links: tuple[Link, ...] = ()
    reconnect: ReconnectRecord = NO_DRAWS

    def __post_init__(self) -> None:
        _check_range("text length", 0, MAX_TEXT_LENGTH, len(self.obstacle))
        _check_range("links", 0, MAX_LINKS, len(self.links))
        _check_range("avoided links", 0, MAX_AVOIDED_LINKS, len(self.avoided_links))
        _check_range("groups", 0, MAX_ROUTED_GROUPS, len(self.unmovable))
        texts = (text for pair in self.unmovable for text in pair)
        _check_range("text length", 0, MAX_TEXT_LENGTH, *map(len, texts))
        _check_range("probe", 0, MAX_COUNT, self.probe)
        for link in self.links:
            _check_range("counts", 0, MAX_COUNT, link.peer, link.ring_nodes, link.step_bytes)
            _check_range("rates", 0, _MAX_MBPS, link.mbps, link.multipath_mbps or 0, link.slow_mbps)
            _check_range("counts", 0, MAX_COUNT, link.rails, link.connections)
            _check_range("slow connections", 0, link.connections, link.slow_connections)
            _check_range("text length", 0, MAX_TEXT_LENGTH, len(link.group), len(link.backend))

    def with_probe_of(self, other: "CollectivesRecord") -> "CollectivesRecord":
        return (
            self
            if other.probe == self.probe
            else replace(self, probe=other.probe, links=other.links)
        )


@dataclass(frozen=True, kw_only=True)
class Refusal:
    reason: str
    remediation: str = ""

    def __post_init__(self) -> None:
        _check_range("text length", 0, MAX_TEXT_LENGTH, len(self.reason), len(self.remediation))


class InForce(NamedTuple):
    """One instruction that the ranks follow."""

    instruction: str
    """The name of a field of the directive."""
    remediation: str
    """The Remediation that asked for it."""
    since_step: int
    """The first step under it. A later directive that repeats it does not move this."""


@dataclass(frozen=True, kw_only=True)
class DirectiveState:
    """What the ranks have agreed on."""

    generation: int = 0
    """The directive in force; 0 before the first."""
    since_step: int = 0
    refusal: Refusal | None = None
    """Set while the latest directive is one that they turned down."""
    remediation: str = ""
    """Who asked for the directive in force. The first release's ranks do not say."""
    instructions: tuple[InForce, ...] | None = None
    """What the remedies have in force. None before the first directive, and from older ranks."""

    def __post_init__(self) -> None:
        _check_range("generation and since_step", 0, MAX_COUNT, self.generation, self.since_step)
        _check_range("text length", 0, MAX_TEXT_LENGTH, len(self.remediation))
        _check_range("instructions", 0, MAX_INSTRUCTIONS, len(self.instructions or ()))
        for instruction, remediation, since_step in self.instructions or ():
            _check_range("text length", 0, MAX_TEXT_LENGTH, len(instruction), len(remediation))
            _check_range("since_step", 0, MAX_COUNT, since_step)


@dataclass(frozen=True, kw_only=True)
class StepRecord:
    version: Literal[1] = 1
    run: str
    """The same on all ranks. It changes with the default process group, as steps start from 0."""
    rank: int
    world_size: int
    step: int
    step_ms: float
    """From the end of the last step to the end of this one, so the optimiser counts too."""
    stage: StageRecord | None = None
    cannot_replan: str = ""
    """Why the pipeline cannot be re-planned. It may then have no stage record."""
    reduction: ReductionRecord | None = None
    batch: BatchRecord | None = None
    collectives: CollectivesRecord | None = None
    directive: DirectiveState = DirectiveState()
    capabilities: tuple[str, ...] = FIRST_CAPABILITIES
    """The directive's instructions that this rank understands. It is sent no others."""

    def __post_init__(self) -> None:
        _check_range("capabilities", 0, _MAX_CAPABILITIES, len(self.capabilities))
        _check_range("text length", 0, MAX_TEXT_LENGTH, len(self.run), len(self.cannot_replan))
        _check_range("text length", 0, MAX_TEXT_LENGTH, *map(len, self.capabilities))
        _check_range("step and world_size", 0, MAX_COUNT, self.step, self.world_size)
        _check_range("rank", 0, self.world_size - 1, self.rank)
        _check_range("step_ms", 0.001, _MAX_MS, self.step_ms)

    def encode(self) -> bytes:
        return _line(self)


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A rank's answer to the last request for one. Before any, it only says that it can."""

    request: str = ""
    after_step: int = 0
    error: str = ""

    def __post_init__(self) -> None:
        _check_range("text length", 0, MAX_TEXT_LENGTH, len(self.request), len(self.error))
        _check_range("after_step", 0, MAX_COUNT, self.after_step)


class Wait(NamedTuple):
    """How long a rank waited in one step, for one kind of operation in one process group."""

    group: str
    operation: str
    position: int
    """Its rank within the group. Together, the ranks' positions give the group's members."""
    ranks: int
    total_ms: float
    most_ms: float


class Progress(NamedTuple):
    """A count that ends up the same on every rank that takes part."""

    group: str
    link: str
    """Empty for the group's collectives. For transfers, the sender's and receiver's positions."""
    begun: int
    operation: str
    """The last that this rank began."""
    timeout_s: float
    """After which the group ends the job. 0 if that is unknown."""


class Position(NamedTuple):
    """Where a step has ended, in terms that all members of a process group share."""

    group: str
    collectives: int
    """How many the group had begun by then, in this run."""


@dataclass(frozen=True, kw_only=True)
class Heartbeat:
    """One for each step, and one every few seconds while there is none."""

    version: Literal[1] = 1
    run: str
    rank: int
    world_size: int
    pid: int
    steps_done: int
    step_ms: float | None = None
    """Set if a step has just been done."""
    positions: tuple[Position, ...] = ()
    """That step's. Ranks that give one position different numbers cannot be compared."""
    ended_us: int = 0
    """When that step ended, on the host's clock. It tells Inspector's records apart by step."""
    waits: tuple[Wait, ...] | None = None
    """That step's. None if they were not timed, or if some could not be seen."""
    stall_ms: float | None = None
    """How long its computing stood still in that step. On CUDA, waits may overlap computing."""
    cpu_wait_ms: float = 0.0
    """How long the rank was ready to run in that step, and had no CPU."""
    progress: tuple[Progress, ...] = ()
    """Set once it has stalled."""
    blocked: bool | None = None
    """Whether its device is inside a collective or transfer now. None if that is unknown."""
    device_lags: bool = False
    """Its GPU has not reached all that its host has begun, so `progress` may be far ahead."""
    sync_ms: float | None = None
    collectives: int | None = None
    """The first release's `waits` and `progress`, for a job with one process group."""
    stalled_s: float = 0.0
    """Since the last step or collective."""
    exited: bool = False
    checkpoint: Checkpoint | None = None
    failure: str = ""
    """Why Paceline has turned itself off in this process, which trains on."""

    def __post_init__(self) -> None:
        # In one expression, since an operator checks one for every rank and step.
        if not (
            len(self.run) <= MAX_TEXT_LENGTH >= len(self.failure)
            and 0 <= self.rank < self.world_size <= MAX_COUNT
            and 0 <= self.pid <= MAX_COUNT
            and 0 <= self.steps_done <= MAX_COUNT
            and 0 <= (self.collectives or 0) <= MAX_COUNT
            and 0 <= (self.step_ms or 0) <= _MAX_MS
            and 0 <= (self.sync_ms or 0) <= _MAX_MS
            and 0 <= self.stalled_s <= _MAX_MS
            and 0 <= self.ended_us <= MAX_COUNT
            and 0 <= (self.stall_ms or 0) <= _MAX_MS
            and 0 <= self.cpu_wait_ms <= _MAX_MS
            and len(self.waits or ()) <= MAX_WAITS
            and len(self.progress) <= MAX_PROGRESS
            and len(self.positions) <= MAX_POSITIONS
            and all(len(group) <= MAX_TEXT_LENGTH for group, _ in self.positions)
            and all(map(_is_sound, self.waits or ()))
            and all(len(each.group + each.operation) <= MAX_TEXT_LENGTH for each in self.progress)
        ):
            raise ValueError("a heartbeat has a rank, a count, a duration or a text out of range")

    def encode(self) -> bytes:
        return _line(self)


def _is_sound(wait: Wait) -> bool:
    group, operation, position, ranks, total_ms, most_ms = wait
    return (
        len(group) + len(operation) <= MAX_TEXT_LENGTH
        and 0 <= position < ranks <= MAX_COUNT
        and 0 <= total_ms <= _MAX_MS >= most_ms >= 0
    )


def _line(record: StepRecord | Heartbeat) -> bytes:
    return json.dumps(record, default=vars, separators=(",", ":")).encode() + b"\n"


Pulse = Heartbeat  # its name in the first release
