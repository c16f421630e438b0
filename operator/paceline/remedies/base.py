"""What the life cycle needs to know of a remedy."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from paceline.api.diagnosis import Finding
from paceline.api.fabric import Fabric
from paceline.api.paths import Concern
from paceline.api.policy import Mode
from paceline.api.remediation import Proposal, Remediation, RemediationPhase, Result
from paceline.telemetry.steps import Step

LEAST_GAIN = 0.05
"""The share of step time that a remedy must promise. To stay, it must deliver half of that."""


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
    def concerns(self) -> list[Concern]:
        return [c for c in self.fabric.status.concerns if c.affects(self.nodes)]


@dataclass(frozen=True, kw_only=True)
class Situation:
    steps: tuple[Step, ...]
    """Empty while telemetry is missing."""
    findings: tuple[Finding, ...]
    persistence: int
    placement: Placement | None
    mode: Mode | None
    """None while the policy is missing: nothing starts, and nothing is withdrawn for that."""
    now: datetime


@dataclass(frozen=True)
class Declined:
    reason: str


@dataclass(frozen=True)
class Move:
    phase: RemediationPhase
    reason: str
    message: str
    applied_at_step: int | None = None
    result: Result | None = None


CAUSE_GONE = Move(RemediationPhase.WITHDRAWN, "CauseGone", "Withdrawn, since the cause is gone.")


class Remedy(Protocol):
    request: str
    """What is said when it goes ahead."""

    def unavailable(self, situation: Situation) -> str | None:
        """Why this remedy cannot act on the job at all, if so."""

    def blind(self, situation: Situation) -> bool:
        """Whether the evidence that it goes by is missing. Its remediations then stand still."""

    def offer(
        self, situation: Situation, history: Sequence[Remediation]
    ) -> Proposal | Declined | None:
        """An answer to the findings, given its own remediations of this job so far."""

    def review(self, remediation: Remediation, situation: Situation) -> Move | None:
        """The transition that the evidence calls for. Going ahead is the policy's to decide."""
