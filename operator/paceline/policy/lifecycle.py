"""The life cycle that every remedy shares.

    Proposed > Applying > Verifying > Active > Withdrawn
                  |           |
                Failed    Reverted, Inconclusive

The policy says whether a remedy may go ahead or stay. The remedy says what its evidence shows.
"""

from datetime import datetime

from paceline.api.policy import Mode
from paceline.api.remediation import JUST_PLANNED, Proposal, Remediation, RemediationStatus
from paceline.api.remediation import RemediationPhase as Phase
from paceline.remedies import REMEDIES
from paceline.remedies.base import Move, Situation


def advance(remediation: Remediation, situation: Situation) -> Remediation:
    """The remediation after at most one transition."""
    move = None if remediation.phase.ended else _next_move(remediation, situation)
    return moved(remediation, move, situation.now) if move else remediation


def moved(remediation: Remediation, move: Move, now: datetime) -> Remediation:
    old = remediation.status
    known_step = old.applied_at_step if old else None
    status = RemediationStatus(
        phase=move.phase,
        reason=move.reason,
        message=move.message,
        last_transition_time=old.last_transition_time if old and old.phase is move.phase else now,
        applied_at_step=known_step if move.applied_at_step is None else move.applied_at_step,
        result=move.result or (old.result if old else None),
    )
    return remediation.replace(status=status)


def _next_move(remediation: Remediation, situation: Situation) -> Move | None:
    phase, mode, remedy = remediation.phase, situation.mode, REMEDIES[remediation.spec.remedy]
    if remediation.status is None:
        return Move(Phase.PROPOSED, JUST_PLANNED, _in_words(remediation.spec.proposal))
    if mode is Mode.OFF or (mode is Mode.OBSERVE and phase.in_force):
        message = f"Withdrawn, since the policy's mode is now {mode}."
        return Move(Phase.WITHDRAWN, "PolicyChanged", message)
    if remedy.blind(situation):
        return None
    if (move := remedy.review(remediation, situation)) or phase is not Phase.PROPOSED:
        return move

    if mode is Mode.AUTO or (mode is Mode.APPROVE and remediation.spec.approved):
        return Move(Phase.APPLYING, "Authorized", remedy.request)
    if mode is Mode.APPROVE:
        message = "Waiting for approval: set spec.approved to true."
        return Move(Phase.PROPOSED, "AwaitingApproval", message)
    return Move(Phase.PROPOSED, "Observing", "Not applied: the job is only observed.")


def _in_words(proposal: Proposal) -> str:
    before, after = proposal.degraded_step_ms, proposal.predicted_step_ms
    prediction = f" A step should go from {before} ms to {after} ms." if after else ""
    return f"The plan is to {proposal.summary}.{prediction}"
