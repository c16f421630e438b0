"""Starts a new attempt when the nodes that a job's remedies avoid have changed."""

from collections.abc import Sequence
from datetime import datetime

from paceline.api.job import JobPhase, TrainingJobStatus
from paceline.api.remediation import Remediation
from paceline.remedies import effects_of


def follow_evacuations(
    status: TrainingJobStatus, remediations: Sequence[Remediation], now: datetime
) -> TrainingJobStatus:
    """It goes by the stored Remediations, so a restart is never begun and then forgotten."""
    evacuations = [r for r in remediations if effects_of(r).avoided_nodes]
    # A move that could not be judged is no reason to go back.
    plans = (r.spec.proposal.evacuation for r in remediations if r.has_moved)
    unrefuted = {node for plan in plans if plan for node in plan.nodes} & set(status.avoided_nodes)
    wanted = {node for r in evacuations for node in effects_of(r).avoided_nodes}
    avoided = tuple(sorted(wanted | unrefuted))
    if any(remediation.spec.attempt == status.attempt for remediation in evacuations):
        message = f"Starting attempt {status.attempt + 1} away from {', '.join(avoided)}."
    elif status.phase is JobPhase.RESTARTING and set(status.avoided_nodes) - set(avoided):
        message = f"Starting attempt {status.attempt + 1}, which may use those nodes again."
    else:
        return status if avoided == status.avoided_nodes else status.replace(avoided_nodes=avoided)

    status = status.afresh().replace(evacuations=status.evacuations + 1, avoided_nodes=avoided)
    return status.waiting("Evacuating", message, now)
