"""What the life cycle needs to know of a remedy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from paceline.api.diagnosis import Finding
from paceline.api.fabric import Fabric
from paceline.api.job import TrainingJob
from paceline.api.paths import PathIssue
from paceline.api.policy import Mode, StragglerPolicySpec
from paceline.api.remediation import Proposal, Remediation, RemediationPhase, Result
from paceline.api.units import share
from paceline.telemetry.steps import Step
from paceline.wire.records import Heartbeat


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
    step_ms: float | None
    unanswered: tuple[Finding, ...]
    """The findings that no verified remedy answers. Empty while telemetry is missing."""
    placement: Placement | None
    spare_nodes: int | None
    policy: StragglerPolicySpec
    """The defaults, while the job's own is missing."""
    mode: Mode | None
    """None while the policy is missing: nothing starts, and nothing is withdrawn for that."""
    rehearsal: bool
    """The job will not do what is asked, so nothing times out."""
    now: datetime

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.job.status.findings

    @property
    def persistence(self) -> int:
        return self.policy.persistence.steps

    @property
    def least_gain(self) -> float:
        return share(self.policy.least_gain)


@dataclass(frozen=True)
class Declined:
    reason: str


@dataclass(frozen=True)
class Transition:
    phase: RemediationPhase
    reason: str
    message: str
    applied_at_step: int | None = None
    result: Result | None = None


CAUSE_GONE = Transition(
    RemediationPhase.WITHDRAWN, "CauseGone", "Withdrawn, since the cause is gone."
)


class Remedy(ABC):
    removes_cause = False
    preempts = False
    """It is verified without steps, so it need not wait for another's verification."""
    last_resort = False

    def request(self, proposal: Proposal) -> str:
        """What is said when it goes ahead."""
        return "Asked all ranks to switch at one step."

    @abstractmethod
    def unavailable(self, context: Context) -> str | None:
        """Why this remedy cannot act on the job at all, if so."""

    @abstractmethod
    def blind(self, context: Context) -> bool:
        """Whether the evidence that it goes by is missing. Its remediations then stand still."""

    @abstractmethod
    def offer(self, context: Context, history: Sequence[Remediation]) -> Proposal | Declined | None:
        """An answer to the findings, given its own remediations of this job so far."""

    @abstractmethod
    def review(self, remediation: Remediation, context: Context) -> Transition | None:
        """The transition that the evidence calls for. Going ahead is the policy's to decide."""
