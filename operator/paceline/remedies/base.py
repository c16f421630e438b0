"""What the life cycle needs of a remedy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import Any, NamedTuple

from paceline.api.diagnosis import Finding, FindingKind
from paceline.api.fabric import Fabric
from paceline.api.job import TrainingJob
from paceline.api.paths import PathIssue
from paceline.api.policy import StragglerPolicySpec
from paceline.api.remediation import Proposal, Remediation, RemediationPhase, Result
from paceline.api.units import share
from paceline.detect.base import Pace
from paceline.telemetry.group_waits import GroupWaits
from paceline.telemetry.sources.steps import typical_step_ms
from paceline.telemetry.steps import Step
from paceline.wire.records import Heartbeat

VERIFICATION_STEPS, LASTING_STEPS = 5, 10


@dataclass(frozen=True)
class Placement:
    """Where a job runs in a Fabric."""

    fabric: Fabric
    job: str
    """As `namespace/name`."""
    nodes: tuple[str, ...]
    """Those that the Fabric names, in the order of the job's ranks."""
    rdma: bool = False

    @property
    def issues(self) -> list[PathIssue]:
        return [c for c in self.fabric.status.issues if c.affects(self.nodes)]


@dataclass(frozen=True, kw_only=True)
class Context:
    job: TrainingJob
    """With its findings up to date."""
    steps: tuple[Step, ...]
    """Empty while telemetry is missing."""
    heartbeats: tuple[Heartbeat, ...]
    """Each rank's latest."""
    waits: GroupWaits = field(default_factory=GroupWaits)
    pace: Pace | None
    unanswered: tuple[Finding, ...]
    """The findings that no verified remedy answers. Empty while telemetry is missing."""
    placement: Placement | None
    spare_nodes: int | None
    is_queued: bool = False
    policy: StragglerPolicySpec
    """The defaults, while the job's own is missing."""
    now: datetime
    rebalanced: Sequence[tuple[Finding, Result]] = ()
    """The findings that `RebalanceBatch` answers, which it can do only in part."""

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.job.status.findings

    @property
    def hang(self) -> Finding | None:
        return next((f for f in self.findings if f.kind is FindingKind.HANG), None)

    @property
    def persistence(self) -> int:
        return self.policy.persistence.steps

    @property
    def least_gain(self) -> float:
        return share(self.policy.least_gain)

    def has_later_fault(self, remediation: Remediation) -> bool:
        """Whether the latest steps have lost time to a fault found after this remedy had started.

        A slow rank counts even if it is answered, since moving its samples wins back only a part.
        """
        lately = timedelta(milliseconds=sum(s.duration_ms for s in self.steps[-LASTING_STEPS:]))
        costly = (
            *self.unanswered,
            *(f for f in self.findings if f.kind is FindingKind.COMPUTE and not f.quiet_since),
            *(f for f in self.job.status.past_findings if f.until and self.now - f.until < lately),
        )
        started_at = (remediation.status and remediation.status.started_at) or self.now
        return any(
            f.since > started_at and not remediation.spec.proposal.answers(f) for f in costly
        )

    def still_finds(self, proposal: Proposal) -> bool:
        present = {finding.identity for finding in self.findings}
        return any(finding.identity in present for finding in proposal.findings)


@dataclass(frozen=True)
class Declined:
    reason: str
    prospect: Proposal | None = None
    """What it may propose within a few steps. Remedies that promise less wait for that."""


class Reason(NamedTuple):
    word: str
    message: str


class Trial(NamedTuple):
    steps: Sequence[Step]
    step_ms: float


class Cause(Enum):
    SAME = auto()
    CHANGED = auto()
    GONE = auto()
    UNKNOWN = auto()


class Deadline(NamedTuple):
    after: timedelta
    """From the start of the present phase."""
    failure: Reason | None = None
    """Set if missing it means that the remedy has failed, and not only that nothing is known."""


@dataclass(frozen=True)
class Observation:
    """What a remedy sees of one of its Remediations now. None means that it cannot tell."""

    cause: Cause = Cause.SAME
    """The fault, against the one that the proposal was made for."""
    applied: bool | None = None
    """Whether the job or the fabric is seen to run the plan."""
    applied_at_step: int | None = None
    result: Result | None = None
    """Step times with the plan and without it."""
    helps: bool | None = None
    """For a remedy that step times cannot judge."""
    detail: str = ""
    """What shows that it is applied, or whether it helps."""
    failure: Reason | None = None
    """It was tried, and broke."""
    obstacle: Reason | None = None
    """It can no longer be used, through no fault of its own."""
    waiting: Reason | None = None
    deadline: Deadline | None = None
    """In place of the life cycle's usual one."""


@dataclass(frozen=True, kw_only=True)
class Effects:
    """What a Remediation in force wants of the world."""

    instructions: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the ranks' directive."""
    checkpoint: bool = False
    avoided_nodes: tuple[str, ...] = ()
    """An attempt that began before it asked for these is restarted."""


Ticket = Callable[[int], str]
"""Admits that many of the job's nodes to the aggregators."""


class Remedy(ABC):
    """Pure and stateless. It proposes and observes, and the life cycle makes every transition."""

    instructions: tuple[str, ...] = ()
    """Those that it sends to the ranks. It then needs their step records, and their capability."""
    removes_cause = False
    is_gamble = False
    """It may find nothing better, so a sure remedy that promises nearly as much goes first."""
    hands_over = False
    """One that is verified stays in force until a later one of its kind is verified."""
    hides_cause = False
    """Once it is in force, nothing shows how long its fault lasts."""
    shared = False
    """It moves other jobs too. So it waits for no other trial, and no job's steps can undo it."""
    restarts = False
    """It is then the last resort."""

    @abstractmethod
    def unavailable(self, context: Context) -> str | None:
        """Why it cannot act on this job at all, if so."""

    @abstractmethod
    def propose(
        self, context: Context, history: Sequence[Remediation]
    ) -> Proposal | Declined | None:
        """An answer to the findings, given its own Remediations of this job so far."""

    def request(self, proposal: Proposal) -> str:
        """What is said when it goes ahead."""
        return "Asked all ranks to switch at one step."

    def effects(self, remediation: Remediation, ticket: Ticket) -> Effects:
        return Effects()

    @abstractmethod
    def observe(self, remediation: Remediation, context: Context) -> Observation:
        """Called in every pass until the Remediation has ended."""


def trial_of(remediation: Remediation, context: Context) -> Trial | None:
    """The latest steps under a plan, to be held against a step time from before it."""
    is_verifying = remediation.phase is RemediationPhase.VERIFYING
    needed = VERIFICATION_STEPS if is_verifying else LASTING_STEPS
    steps = [step for step in context.steps[-needed:] if step.runs(remediation.metadata.name)]
    if len(steps) < needed:
        return None
    if is_verifying:
        return Trial(steps, typical_step_ms(steps))
    if context.has_later_fault(remediation):
        return None
    # Another fault slows some of these steps before it is found, or before it is answered.
    return Trial(steps, min(step.duration_ms for step in steps))


def switch_of(remediation: Remediation, step: Step) -> Observation:
    """Whether a step shows that the ranks have taken up a Remediation's plan, or refused it."""
    name, refusal = remediation.metadata.name, step.directive.refusal
    if (since := step.runs_since(name)) is not None:
        detail = f"All ranks switched at step {since}, with no restart."
        return Observation(applied=True, applied_at_step=since, detail=detail)
    if refusal and refusal.remediation == name:
        return Observation(failure=Reason("Refused", f"The ranks refused it ({refusal.reason})."))
    return Observation(applied=False)
