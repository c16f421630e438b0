"""What the life cycle needs to know of a remedy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from paceline.api.diagnosis import Finding
from paceline.api.remediation import Proposal, Result
from paceline.telemetry.steps import Step

LEAST_GAIN = 0.05
"""The share of step time that a remedy must promise. To stay, it must deliver half of that."""


@dataclass(frozen=True)
class Declined:
    reason: str


class Remedy(Protocol):
    def unavailable(self, step: Step | None) -> str | None:
        """Why this remedy cannot act on the job at all, if so. Not every job has steps."""

    def propose(
        self, findings: Sequence[Finding], steps: Sequence[Step], undecided: Sequence[Proposal]
    ) -> Proposal | Declined:
        """An answer to the findings.

        Args:
            steps: Recent ones. All ran unaided, or all under one verified proposal.
            undecided: Earlier proposals for this same fault, whose gain could not be told.
        """

    def observed(self, proposal: Proposal, step: Step) -> bool:
        """Whether the step's telemetry shows the proposal in force."""

    def same_cause(self, proposal: Proposal, step: Step) -> bool:
        """Whether the fault in this step is still the one that the proposal was made for."""

    def outdated(
        self, proposal: Proposal, findings: Sequence[Finding], steps: Sequence[Step]
    ) -> bool:
        """Whether the fault has changed so much that a verified proposal is worth giving up."""

    def measure(self, proposal: Proposal, steps: Sequence[Step]) -> Result:
        """Steps that ran with the proposal, against what they would have taken without it."""
