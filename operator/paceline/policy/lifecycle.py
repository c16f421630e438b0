"""The life cycle that every remedy shares.

    Proposed > Applying > Verifying > Active > Withdrawn
                  |           |
                Failed    Reverted, Inconclusive

The remedy says what its evidence shows. The brakes say whether it may go ahead.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime

from paceline.api.job import TrainingJob
from paceline.api.policy import Mode, RemedyName, StragglerPolicySpec
from paceline.api.remediation import (
    BY_HAND,
    JUST_PLANNED,
    REJECTED,
    Proposal,
    Remediation,
    RemediationStatus,
)
from paceline.api.remediation import RemediationPhase as Phase
from paceline.policy.choice import worth
from paceline.policy.cluster_state import ClusterState
from paceline.policy.gates import authorize, pause
from paceline.remedies import REMEDIES
from paceline.remedies.base import Context, Transition


def advance(
    remediations: Sequence[Remediation],
    contexts: Mapping[RemedyName, Context],
    job: TrainingJob,
    policy: StragglerPolicySpec | None,
    circumstances: ClusterState,
    now: datetime,
) -> tuple[Remediation, ...]:
    """Each after at most one transition."""
    after, waiting = list(remediations), []
    for index, remediation in enumerate(remediations):
        if remediation.phase.ended:
            continue
        context = contexts[remediation.spec.remedy]
        if move := _by_order(remediation, context, job, circumstances):
            after[index] = moved(remediation, move, now)
        elif not (remedy := REMEDIES[remediation.spec.remedy]).blind(context):
            if move := remedy.review(remediation, context):
                after[index] = moved(remediation, move, now)
            elif remediation.phase is Phase.PROPOSED:
                waiting.append(index)

    for index in sorted(
        waiting, key=lambda i: -worth(after[i].spec.remedy, after[i].spec.proposal)
    ):
        if move := authorize(after[index], after, job, policy, circumstances, now):
            after[index] = moved(after[index], move, now)

    trying = [r for r in after if r.phase.on_trial]
    if first := next((r for r in trying if REMEDIES[r.spec.remedy].preempts), None):
        message = f"{first.metadata.name} goes first, so the gain cannot be told."
        superseded = Transition(Phase.INCONCLUSIVE, "Superseded", message)
        for index, remediation in enumerate(after):
            if remediation.phase.on_trial and not REMEDIES[remediation.spec.remedy].preempts:
                after[index] = moved(remediations[index], superseded, now)
    return tuple(after)


def moved(remediation: Remediation, move: Transition, now: datetime) -> Remediation:
    old = remediation.status
    known_step = old.applied_at_step if old else None
    status = RemediationStatus(
        phase=move.phase,
        reason=move.reason,
        message=move.message,
        last_transition_time=old.last_transition_time if old and old.phase is move.phase else now,
        started_at=(old and old.started_at) or (now if move.phase is Phase.APPLYING else None),
        applied_at_step=known_step if move.applied_at_step is None else move.applied_at_step,
        result=move.result or (old.result if old else None),
    )
    return remediation if status == old else remediation.replace(status=status)


def _by_order(
    remediation: Remediation, context: Context, job: TrainingJob, circumstances: ClusterState
) -> Transition | None:
    """What people have asked for, which needs no evidence."""
    phase, mode = remediation.phase, context.mode
    if remediation.status is None:
        return Transition(Phase.PROPOSED, JUST_PLANNED, _in_words(remediation.spec.proposal))
    if remediation.spec.rejected or remediation.metadata.name in job.reverts:
        if phase.in_force:
            return Transition(Phase.REVERTED, BY_HAND, "Reverted by hand.")
        return Transition(Phase.WITHDRAWN, REJECTED, "Rejected by hand.")
    if mode is Mode.OFF or (mode is Mode.OBSERVE and phase.in_force):
        message = f"Withdrawn, since the policy's mode is now {mode}."
        return Transition(Phase.WITHDRAWN, "PolicyChanged", message)
    restarts_soon = phase is Phase.APPLYING and remediation.spec.proposal.evacuation
    if restarts_soon and (why := pause(job, circumstances)):
        return Transition(Phase.WITHDRAWN, "Paused", f"Withdrawn before the restart, since {why}.")
    return None


def _in_words(proposal: Proposal) -> str:
    before, after = proposal.degraded_step_ms, proposal.predicted_step_ms
    prediction = f" A step should go from {before} ms to {after} ms." if before and after else ""
    return f"The plan is to {proposal.summary}.{prediction}"
