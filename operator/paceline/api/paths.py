"""What is known of a Fabric's paths, and the plan for them. It outlives the operator."""

from collections.abc import Collection
from datetime import datetime
from enum import StrEnum

from paceline.api.base import Condition, Model
from paceline.api.diagnosis import Finding, FindingKind, PathTrouble
from paceline.api.reduction import AggregatorStatus

FULL_WEIGHT = 100

Scope = tuple[str, ...]
"""Where on a path: no node for all of it, one for its uplink, two for what those exchange."""


def covers(scope: Scope, nodes: Collection[str]) -> bool:
    return all(node in nodes for node in scope)


class Cut(Model):
    path: str
    """The path."""
    nodes: Scope = ()
    """None for the whole path; one for that node's traffic; two for what they exchange."""
    weight: int
    """The percentage of its usual share that it keeps. 0 drains it."""


class Pin(Model):
    node: str
    """The sender."""
    peer: str
    """The receiver."""
    paths: tuple[str, ...]
    """In the order in which they divide the range of the flows' hashes."""
    weights: tuple[int, ...]
    """Each one's part of that range."""


class PathPlan(Model):
    generation: int = 0
    """It rises with every change."""
    since: datetime | None = None
    """When it was made."""
    cuts: tuple[Cut, ...] = ()
    """The paths that get less than their usual share."""
    pins: tuple[Pin, ...] = ()
    """The large flows that are kept apart."""

    @property
    def empty(self) -> bool:
        return not self.cuts and not self.pins

    def weight(self, path: str, nodes: Collection[str] = ()) -> int:
        """For traffic between these nodes."""
        weights = (cut.weight for cut in self.cuts if cut.path == path and covers(cut.nodes, nodes))
        return min(weights, default=FULL_WEIGHT)


class PathIssue(Model):
    path: str
    """The path."""
    nodes: Scope = ()
    """None for the whole path; one for that node's link to it; two for the way between them."""
    trouble: PathTrouble
    """What is wrong."""
    evidence: str
    """What the agents measured."""
    since: datetime
    """When it was found."""
    held: str | None = None
    """Why the plan leaves it alone."""
    waits_for: tuple[str, ...] = ()
    """The jobs whose policies hold it."""
    watched_jobs: tuple[str, ...] = ()
    """Those of them that are only watched, if they hold it back for a job that is not."""

    @property
    def finding(self) -> Finding:
        facts = self.model_dump(include={"path", "nodes", "trouble", "evidence", "since"})
        return Finding(kind=FindingKind.NETWORK, **facts)

    def affects(self, nodes: Collection[str]) -> bool:
        """Whether a job on these nodes meets it, and would be moved by its answer."""
        return covers(self.nodes, nodes)

    def answered_by(self, plan: PathPlan) -> bool:
        return plan.weight(self.path, self.nodes) < FULL_WEIGHT


class PathFault(PathIssue):
    speed: float
    """An estimate of a flow's speed on it, as a share of that on the best path."""
    weight: int
    """The percentage of its usual share that the strategy gives it."""
    clear_since: datetime | None = None
    """Since when it has been healthy again."""
    rises_at: datetime | None = None
    """When its weight will next rise, if it stays as much better as it is."""
    relapses: int = 0
    """How often it has gone bad again after coming back, each time within an hour."""

    @property
    def finding(self) -> Finding:
        return super().finding.replace(episodes=self.relapses + 1 if self.relapses else None)


class Collision(PathIssue):
    pins: tuple[Pin, ...]
    """What would part the flows."""
    jobs: tuple[str, ...]
    """The jobs that ran when it was found. It is forgotten when they change."""
    traffic_mbps: int
    """What the pinned nodes sent before."""
    parted_mbps: int | None = None
    """What they sent with the pins."""

    @property
    def futile(self) -> bool:
        return self.parted_mbps is not None and self.parted_mbps < 1.05 * self.traffic_mbps

    def affects(self, nodes: Collection[str]) -> bool:
        return any(covers((pin.node, pin.peer), nodes) for pin in self.pins)

    def answered_by(self, plan: PathPlan) -> bool:
        return set(self.pins) <= set(plan.pins)


class PathHealth(StrEnum):
    HEALTHY = "Healthy"
    BAD = "Bad"
    PARTLY_BAD = "PartlyBad"
    RECOVERING = "Recovering"
    UNVERIFIED = "Unverified"
    UNKNOWN = "Unknown"


class PathStatus(Model):
    name: str
    """The path."""
    health: PathHealth
    """`Unknown` while no job's nodes probe it. `Unverified` if it has never answered."""
    verified: bool | None = None
    """Set once a probe has been answered on it. Only then does silence mean that it is dead."""
    rtt_ms: float | None = None
    """The round trip. The figures are rewritten when a health changes, and once a minute."""
    rate_mbps: int | None = None
    """The rate at which trains arrive. On a fast path, that is the agent's own limit."""
    lost_percent: float | None = None
    """Probes that were not answered."""
    marked_percent: float | None = None
    """Probes that met congestion, by their ECN marks."""


class FabricStatus(Model):
    paths: tuple[PathStatus, ...] = ()
    """Each path's health."""
    measured_at: datetime | None = None
    """When those figures were taken."""
    faults: tuple[PathFault, ...] = ()
    """What is bad, or on its way back."""
    past_faults: tuple[PathFault, ...] = ()
    """The last few that ended within the hour."""
    collision: Collision | None = None
    """Large flows that share a healthy link."""
    reroutes: tuple[Pin, ...] = ()
    """Where `Flow` has put the flows, for as long as their paths are drained."""
    jobs: tuple[str, ...] = ()
    """The jobs that run across it, as `namespace/name`. The plan ends with the last."""
    plan: PathPlan = PathPlan()
    """What the driver is asked for."""
    applied: PathPlan = PathPlan()
    """The last plan that the driver read back."""
    rollbacks: int = 0
    """Plans in a row that could not be applied."""
    retry_at: datetime | None = None
    """After a rollback, when the next plan may be tried."""
    dry_run: tuple[str, ...] = ()
    """What the driver would do, under `spec.dryRun`."""
    aggregators: tuple[AggregatorStatus, ...] = ()
    """Each aggregator's place and users."""
    conditions: tuple[Condition, ...] = ()
    """`Ready`, and where they apply, `PathsHealthy`, `Applied` and `AggregatorsUsable`."""

    @property
    def issues(self) -> tuple[PathIssue, ...]:
        return (*self.faults, self.collision) if self.collision else self.faults

    @property
    def verified_paths(self) -> set[str]:
        """The first release set no flag, and its other healths say the same."""
        worked = PathHealth.HEALTHY, PathHealth.PARTLY_BAD, PathHealth.RECOVERING
        return {path.name for path in self.paths if path.verified or path.health in worked}

    @property
    def concerns(self) -> tuple[PathIssue, ...]:
        """The first release's name for `issues`."""
        return self.issues

    @property
    def restored(self) -> bool:
        """Whether nothing of any plan is left in the network."""
        return self.plan.empty and self.applied.generation == self.plan.generation

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)


Concern = PathIssue  # its name in the first release
