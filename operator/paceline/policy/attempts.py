"""What a job's remediations and its attempts mean for one another."""

from collections.abc import Sequence
from datetime import datetime

from paceline.api.job import JobPhase, TrainingJobStatus
from paceline.api.remediation import Remediation
from paceline.api.remediation import RemediationPhase as Phase
from paceline.policy.lifecycle import moved
from paceline.remedies.base import Transition

_OUTLIVED = Transition(
    Phase.WITHDRAWN, "AttemptEnded", "The attempt that it was made for has ended."
)


def end_if_outlived(
    remediation: Remediation, status: TrainingJobStatus, now: datetime
) -> Remediation:
    current = remediation.spec.attempt == status.attempt or _keeps_away(remediation)
    if remediation.phase.ended or (current and not status.phase.ended):
        return remediation
    return moved(remediation, _OUTLIVED, now)


def follow_evacuations(
    status: TrainingJobStatus, remediations: Sequence[Remediation], now: datetime
) -> TrainingJobStatus:
    """It goes by the stored Remediations, so a restart is never begun and then forgotten."""
    evacuations = [remediation for remediation in remediations if _keeps_away(remediation)]
    plans = filter(None, (remediation.spec.proposal.evacuation for remediation in evacuations))
    avoided = tuple(sorted({node for plan in plans for node in plan.nodes}))
    if any(remediation.spec.attempt == status.attempt for remediation in evacuations):
        message = f"Starting attempt {status.attempt + 1} away from {', '.join(avoided)}."
    elif status.phase is JobPhase.RESTARTING and set(status.avoided_nodes) - set(avoided):
        message = f"Starting attempt {status.attempt + 1}, which may use those nodes again."
    else:
        return status if avoided == status.avoided_nodes else status.replace(avoided_nodes=avoided)

    status = status.afresh().replace(evacuations=status.evacuations + 1, avoided_nodes=avoided)
    return status.waiting("Evacuating", message, now)


def _keeps_away(remediation: Remediation) -> bool:
    under_way = remediation.phase in (Phase.VERIFYING, Phase.ACTIVE)
    return under_way and remediation.spec.proposal.evacuation is not None
