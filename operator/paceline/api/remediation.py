"""Remediation: one action on one job, with its evidence, prediction and result."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import StrEnum

from pydantic import ConfigDict

from paceline.api.base import Column, Model, Resource, immutable, validated_by
from paceline.api.diagnosis import Finding, FindingKind
from paceline.api.policy import RemedyName
from paceline.api.reduction import ReductionPlan

JUST_PLANNED, REJECTED, BY_HAND, BUDGET_SPENT = "Planned", "Rejected", "ByHand", "BudgetSpent"
SLOWER, REGRESSED = "Slower", "Regressed"


class RemediationPhase(StrEnum):
    PROPOSED = "Proposed"
    APPLYING = "Applying"
    VERIFYING = "Verifying"
    ACTIVE = "Active"
    WITHDRAWN = "Withdrawn"
    REVERTED = "Reverted"
    INCONCLUSIVE = "Inconclusive"
    FAILED = "Failed"

    @property
    def in_force(self) -> bool:
        return self in (self.APPLYING, self.VERIFYING, self.ACTIVE)

    @property
    def on_trial(self) -> bool:
        return self in (self.APPLYING, self.VERIFYING)

    @property
    def ended(self) -> bool:
        return self is not self.PROPOSED and not self.in_force


class PipelinePlan(Model):
    order: tuple[str, ...]
    """Each rank's operations: `F` forward, `B` input gradient, `W` weight gradient. A number
    names the stage of those that follow."""
    delegated_links: tuple[int, ...] = ()
    """The global ranks whose links to the next stage use delegated transfers."""
    link_delay_ms: tuple[float, ...]
    """The measured delays that it was made for."""
    link_gap_ms: tuple[float, ...] = ()
    """The least time between two arrivals, on each link that lacks bandwidth; else 0."""
    old_model_ms: float
    """The pipeline model's step time for the job's own plan under those delays."""


class SlowRank(Model):
    rank: int
    """The global rank."""
    slowness: float
    """How many times as long as its peers it takes for a sample."""


class BatchPlan(Model):
    slow_ranks: tuple[SlowRank, ...]
    """Those that give samples to the others. The ranks work out the shares for each step."""
    lost_ms: float
    """What they add to the forward and backward passes with no remedy, by the model."""


class AvoidedLink(Model):
    rank: int
    """A global rank at one end."""
    peer: int
    """One at the other."""


class RoutePlan(Model):
    avoided_links: tuple[AvoidedLink, ...] = ()
    """The links whose nodes are no longer to be neighbours. The ranks work out the order."""
    multipath: bool = False
    """Whether the collectives go over Paceline's transport."""
    groups: tuple[str, ...] = ()
    """The process groups that lose the time, and are moved. If there are none, all busy ones."""


class ReconnectPlan(Model):
    groups: tuple[str, ...] = ()
    """The process groups that draw fresh connections. If there are none, all that the steps use."""
    odds_percent: int
    """The chance that one set of fresh connections misses every slow path."""
    candidates: int
    """How many sets each group may try."""
    budget_seconds: int
    """How long training may stand still for that."""
    healthy_percent: int
    """A set that takes this much of the present time, or less, ends the search."""


class EvacuationPlan(Model):
    nodes: tuple[str, ...]
    """Those to leave."""
    checkpoint: bool
    """Whether the job is first asked for one."""
    cost_seconds: int
    """What the policy takes a restart to cost."""
    work_lost_seconds: int
    """With no checkpoint, the most work that is lost: all since the attempt began."""
    request: str | None = None
    """The annotation `paceline.dev/evacuate` that asked for it, if it was started by hand."""


class Proposal(Model):
    summary: str
    """The action, in words."""
    findings: tuple[Finding, ...]
    """The findings that it answers."""
    degraded_step_ms: int | None = None
    """The step time with no remedy: measured, or estimated if it takes over from another."""
    predicted_step_ms: int | None = None
    """The step time expected with it. `ReweightPaths` goes by probes, and gives none."""
    pipeline: PipelinePlan | None = None
    """The plan, for `ReplanPipeline`."""
    reduction: ReductionPlan | None = None
    """The plan, for `InNetworkReduction`."""
    batch: BatchPlan | None = None
    """The plan, for `RebalanceBatch`."""
    route: RoutePlan | None = None
    """The plan, for `ReorderRing` and `Multipath`."""
    reconnect: ReconnectPlan | None = None
    """The plan, for `Reconnect`."""
    evacuation: EvacuationPlan | None = None
    """The plan, for `Evacuate`."""
    fabric: str | None = None
    """The Fabric that holds the plan of `ReweightPaths`, or the aggregators."""

    def is_about(self, findings: Sequence[Finding]) -> bool:
        """Whether it was made for one of their places, at any time. With no place, it is."""
        places = {finding.identity[:-1] for finding in findings}
        return not (places and self.findings) or any(
            f.identity[:-1] in places for f in self.findings
        )

    def answers(self, finding: Finding) -> bool:
        # These help on every link, also on one that is found slow later.
        if self.reduction or (self.route and self.route.multipath):
            return finding.kind is FindingKind.NETWORK and not (finding.path or finding.stages)
        return any(finding.identity == own.identity for own in self.findings)


class RemediationSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=validated_by(
            *(
                immutable(field, "only approved and rejected may be edited")
                for field in ("job", "attempt", "remedy", "proposal")
            )
        )
    )

    job: str
    """The TrainingJob."""
    attempt: int
    """The attempt of that job."""
    remedy: RemedyName
    """The remedy."""
    proposal: Proposal
    """The evidence and the prediction."""
    approved: bool = False
    """Set it to let the action go ahead under the `Approve` mode."""
    rejected: bool = False
    """Set it to turn the action down, or undo it. It is not proposed again for this cause."""


class Result(Model):
    step_ms: int
    """The step time measured with the remedy."""
    without_remedy_ms: int
    """What the old setting would give now: a trial of the ring, or else an estimate."""

    def gains(self, share: float) -> bool:
        return self.step_ms <= self.without_remedy_ms * (1 - share)


class RemediationStatus(Model):
    phase: RemediationPhase
    """Where it is in the life cycle."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, in a sentence."""
    last_transition_time: datetime
    """When the phase began."""
    started_at: datetime | None = None
    """When it went ahead. Budgets count these."""
    applied_at_step: int | None = None
    """The first step that ran with it, counted from 0."""
    result: Result | None = None
    """What verification measured."""


class Remediation(Resource):
    """One action on one job. The operator creates it, and it is deleted with the job."""

    plural = "remediations"
    short_name = "remed"
    columns = (
        Column("Job", ".spec.job"),
        Column("Remedy", ".spec.remedy"),
        Column("Phase", ".status.phase"),
        Column("Before(ms)", ".spec.proposal.degradedStepMs", "integer"),
        Column("Predicted(ms)", ".spec.proposal.predictedStepMs", "integer"),
        Column("Measured(ms)", ".status.result.stepMs", "integer"),
        Column("Reason", ".status.reason", wide=True),
    )

    spec: RemediationSpec
    status: RemediationStatus | None = None

    @property
    def phase(self) -> RemediationPhase:
        return self.status.phase if self.status else RemediationPhase.PROPOSED

    @property
    def reason(self) -> str | None:
        return self.status.reason if self.status else None

    @property
    def number(self) -> int:
        suffix = self.metadata.name.rpartition("-r")[2]
        return int(suffix) if suffix.isdecimal() else 0

    @property
    def ruled_out(self) -> bool:
        """Whether it must not be tried again on the same cause.

        One that helped at first gets a new trial, since something else may have slowed the job.
        """
        reverted = self.phase is RemediationPhase.REVERTED and self.reason != REGRESSED
        return reverted or self.reason == REJECTED

    @property
    def has_moved(self) -> bool:
        """Whether this evacuation ended its attempt, which is over, and still holds."""
        return self.phase.in_force or self.phase is RemediationPhase.INCONCLUSIVE

    def answers(self, finding: Finding) -> bool:
        """Whether it is verified, keeps its gain, and was started for this fault."""
        status, proposal = self.status, self.spec.proposal
        if not status or status.phase is not RemediationPhase.ACTIVE or status.reason == SLOWER:
            return False
        planned_for = any(finding.identity == own.identity for own in proposal.findings)
        return planned_for or (
            proposal.answers(finding) and finding.began <= (status.started_at or finding.began)
        )

    def time_in_phase(self, now: datetime) -> timedelta:
        return now - self.status.last_transition_time if self.status else timedelta(0)

    @property
    def unjudged(self) -> bool:
        """Whether the policy has yet to say if it may go ahead."""
        return self.reason in (None, JUST_PLANNED)
