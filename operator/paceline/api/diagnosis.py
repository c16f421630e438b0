"""What the detector has learned about a job. It is stored, so that it outlives the operator."""

from datetime import datetime, timedelta
from enum import StrEnum

from paceline.api.base import Model

_PLACES_NAMED = 3


class Health(StrEnum):
    HEALTHY = "Healthy"
    DEGRADED = "Degraded"
    MITIGATED = "Mitigated"
    UNKNOWN = "Unknown"


class FindingKind(StrEnum):
    NETWORK = "Network"
    COMPUTE = "Compute"
    HANG = "Hang"


class Loss(StrEnum):
    LATENCY = "Latency"
    BANDWIDTH = "Bandwidth"


class Extent(StrEnum):
    LINK = "Link"
    NODE = "Node"
    PATHS = "Paths"
    FABRIC = "Fabric"


class PathTrouble(StrEnum):
    DEAD = "Dead"
    DELAYED = "Delayed"
    NARROW = "Narrow"
    LOSSY = "Lossy"
    MARKED = "Marked"
    COLLISION = "Collision"


class Trait(StrEnum):
    PAUSES = "Pauses"
    UNEVEN_BATCHES = "UnevenBatches"
    HEAVY_STAGE = "HeavyStage"

    @property
    def description(self) -> str:
        return {
            Trait.PAUSES: "single steps take far longer, as they do with evaluation, "
            "checkpoints or garbage collection",
            Trait.UNEVEN_BATCHES: "ranks take turns at being last, as they do with sequences "
            "of uneven length",
            Trait.HEAVY_STAGE: "one pipeline stage has more work than the others",
        }[self]


class Throttle(StrEnum):
    POWER_CAP = "PowerCap"
    HARDWARE_SLOWDOWN = "HardwareSlowdown"
    THERMAL = "Thermal"
    POWER_BRAKE = "PowerBrake"


class Gpu(Model):
    index: str
    """Its number on the node."""
    clock_mhz: int
    """Its SM clock."""
    peers_mhz: int | None = None
    """That of the pod's other GPUs."""
    celsius: int | None = None
    """Its temperature."""
    throttled_by: tuple[Throttle, ...] = ()
    """Why its clock is held down."""

    @property
    def is_faulty(self) -> bool:
        """Any busy GPU runs at its power cap."""
        return bool(set(self.throttled_by) - {Throttle.POWER_CAP})

    @property
    def description(self) -> str:
        return (
            f"GPU {self.index} runs at {self.clock_mhz} MHz"
            + f" against its peers' {self.peers_mhz}" * bool(self.peers_mhz)
            + f", at {self.celsius} °C" * bool(self.celsius)
            + f", throttled by {' and '.join(self.throttled_by)}" * bool(self.throttled_by)
        )


class Finding(Model):
    kind: FindingKind
    """`Network` for slow transfers, `Compute` for a late rank, `Hang` for a standstill."""
    stages: tuple[int, ...] = ()
    """In a pipeline: the slow stage, or the two ends of the slow link."""
    ranks: tuple[int, ...] = ()
    """The global ranks at fault, where they are known."""
    pods: tuple[str, ...] = ()
    """The pods at fault; for a link, sender then receiver. Empty when the place is unknown."""
    nodes: tuple[str, ...] = ()
    """Their nodes. For a path, the nodes at which it is bad; none if it is bad for all."""
    path: str | None = None
    """The Fabric's path at fault, as the agents' probes find."""
    trouble: PathTrouble | None = None
    """What is wrong with that path."""
    port: str | None = None
    """The NIC port whose counters show the fault."""
    likely: bool | None = None
    """Set when the place rests on weak evidence, such as ring order. It then triggers no remedy."""
    extent: Extent | None = None
    """Set once the ranks have probed their links. The fault is on one `Link`, on all of a `Node`'s,
    on some of the `Paths` between nodes, or on the whole `Fabric`."""
    loss: Loss | None = None
    """What a `Network` fault has cost, where that can be told."""
    first_step: int | None = None
    """The first slow step, outside a pipeline. 0 if the check at the job's start has found it."""
    last_step: int | None = None
    """The last, once it has ended."""
    since: datetime
    """When it was found."""
    found_after_ms: int | None = None
    """How long it had lasted by then, going by the steps' times."""
    until: datetime | None = None
    """When it was found to have ended."""
    cost_ms: int | None = None
    """What it adds to a step, with no remedy. For a `Hang`, how long the job had stood still.
    Probes cannot tell that of a path."""
    evidence: str
    """What was measured."""
    gpu: Gpu | None = None
    """The slow pod's slowest GPU, where Prometheus has DCGM's metrics."""
    episodes: int | None = None
    """Set once the place flaps: how many times it has failed."""
    quiet_since: datetime | None = None
    """Set while a place that flaps is between two episodes."""
    quiet_seconds: int | None = None
    """How long it has been quiet between its episodes, in all."""

    @property
    def identity(self) -> tuple[FindingKind, tuple[int, ...], tuple[str, ...], datetime]:
        """The same for as long as one fault lasts, or flaps."""
        names = (self.path, *self.nodes) if self.path else self.pods
        # One pod may hold the same stage of several replicas.
        return self.kind, self.stages and self.stages + self.ranks, names, self.since

    @property
    def began(self) -> datetime:
        return self.since - timedelta(milliseconds=self.found_after_ms or 0)

    @property
    def is_of_one_pods_compute(self) -> bool:
        return self.kind is FindingKind.COMPUTE and len(self.pods) == 1 and not self.likely

    def cost_is_near(self, cost_ms: float, share: float) -> bool:
        return self.cost_ms is not None and abs(cost_ms - self.cost_ms) <= share * self.cost_ms

    @property
    def reason(self) -> str:
        """As Events and conditions give it."""
        slow = {FindingKind.NETWORK: "SlowLink", FindingKind.COMPUTE: "SlowCompute"}
        return "BadPath" if self.path else slow.get(self.kind, self.kind.value)

    @property
    def message(self) -> str:
        if self.kind is FindingKind.HANG:
            return f"The job hangs on {self.place}: {self.evidence}."
        if self.path:
            return f"Trouble on {self.place} ({self.trouble}): {self.evidence}."
        cost = f"It costs about {self.cost_ms} ms a step."
        said = self.evidence + (f"; {self.gpu.description}" if self.gpu else "")
        flaps = f" It flaps, and has failed {self.episodes} times." * bool(self.episodes)
        return f"{self.kind} fault on {self.place}: {said}. {cost}{flaps}"

    @property
    def place(self) -> str:
        if self.path:
            at = ("", " at ", " between ")[len(self.nodes)]
            return f"path {self.path}{at}{' and '.join(self.nodes)}"
        names = [f"stage {stage}" for stage in self.stages] or [f"pod {pod}" for pod in self.pods]
        where = [
            node if name == f"pod {node}" else f"{name} ({node})"  # logs know only hosts
            for name, node in zip(names, self.nodes, strict=True)
        ]
        if not where:
            wide = {Extent.PATHS: "some of the fabric's paths", Extent.FABRIC: "the whole fabric"}
            return wide.get(self.extent, "an unknown place") if self.extent else "an unknown place"
        if self.kind is FindingKind.NETWORK and len(where) == 2:
            text = f"the link between {where[0]} and {where[1]}"
        else:
            text = ", ".join(where[:_PLACES_NAMED]) + " and others" * (len(where) > _PLACES_NAMED)
        return text + f", port {self.port}" * bool(self.port) + ", most likely" * bool(self.likely)


class Baseline(Model):
    step_ms: float
    """The healthy step time."""
    estimated: bool | None = None
    """Set while no healthy step has been seen, since a link has been slow from the first."""
    spread_ms: float | None = None
    """How much healthy steps vary, if that is much. It is tolerated on top of the threshold."""
    traits: tuple[Trait, ...] = ()
    """What the job does by itself that makes its steps or ranks uneven. No host is at fault."""
    cadence: str | None = None
    """The operations that mark a step, if the job does not report its steps."""
    forward_ms: tuple[float, ...] = ()
    """Each stage's forward time for one microbatch."""
    backward_ms: tuple[float, ...] = ()
    """Each stage's backward time, or its input gradient's if that pass is split."""
    weight_ms: tuple[float, ...] = ()
    """Each stage's weight-gradient time; 0 if backward passes are whole."""
    link_delay_ms: tuple[float, ...] = ()
    """Each link's one-way transfer time."""
    link_gap_ms: tuple[float, ...] = ()
    """The least time between two arrivals, on each link whose bandwidth sets it; else 0."""
    operation_ms: dict[str, float] | None = None
    """Unused. The first release stored the time of each kind of operation here."""
