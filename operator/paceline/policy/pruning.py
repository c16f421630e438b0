"""Which of a job's Remediations are of no more use."""

from collections.abc import Sequence
from datetime import datetime

from paceline.api.job import TrainingJobStatus
from paceline.api.policy import StragglerPolicySpec
from paceline.api.remediation import Remediation
from paceline.api.units import span

MOST_KEPT = 50


def prunable(
    remediations: Sequence[Remediation],
    status: TrainingJobStatus,
    policy: StragglerPolicySpec,
    now: datetime,
) -> list[Remediation]:
    """They come oldest first. The last always stays, since the next is numbered from it."""

    def needed(remediation: Remediation) -> bool:
        rules, age = policy.remedies.of(remediation.spec.remedy), remediation.time_in_phase(now)
        started = remediation.status and remediation.status.started_at
        counts = started and age < max(span(rules.budget.per), span(rules.cooldown))
        bars = remediation.ruled_out and remediation.spec.attempt == status.attempt
        proposal = remediation.spec.proposal
        avoids = proposal.evacuation and remediation.has_moved
        return bool(counts or avoids or (bars and any(map(proposal.answers, status.findings))))

    surplus, keep_for = len(remediations) - MOST_KEPT, span(policy.keep_remediations)
    return [
        remediation
        for index, remediation in enumerate(remediations[:-1])
        if remediation.phase.ended
        and (index < surplus or remediation.time_in_phase(now) > keep_for)
        and not needed(remediation)
    ]
