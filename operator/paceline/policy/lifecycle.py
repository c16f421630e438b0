"""The life cycle that every remedy shares.

    Proposed > Applying > Verifying > Active > Withdrawn
                  |           |
                Failed    Reverted, Inconclusive

A working remedy looks like recovery, and a fault that ends by itself flatters a useless one.
So a remedy is verified and withdrawn on its cause, never on step time alone.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import takewhile

from paceline.api.diagnosis import Finding
from paceline.api.policy import Mode
from paceline.api.remediation import JUST_PLANNED, Remediation, RemediationStatus
from paceline.api.remediation import RemediationPhase as Phase
from paceline.remedies import REMEDIES
from paceline.remedies.base import LEAST_GAIN
from paceline.telemetry.steps import Step

VERIFICATION_STEPS = 5
# A busy kubelet may take a minute to project an annotation, and the ranks a few steps to agree.
_APPLY_TIME = timedelta(minutes=2)
_APPLY_STEPS = 10


@dataclass(frozen=True, kw_only=True)
class Situation:
    steps: tuple[Step, ...]
    """Empty while telemetry is missing."""
    findings: tuple[Finding, ...]
    persistence: int
    mode: Mode | None
    """None while the policy is missing: nothing starts, and nothing is withdrawn for that."""
    now: datetime


def advance(remediation: Remediation, situation: Situation) -> Remediation:
    """The remediation after at most one transition."""
    phase, steps, now = remediation.phase, situation.steps, situation.now
    if phase.ended:
        return remediation
    if remediation.status is None:
        return _proposed(remediation, now)
    if situation.mode is Mode.OFF or (situation.mode is Mode.OBSERVE and phase.in_force):
        message = f"Withdrawn, since the policy's mode is now {situation.mode}."
        return move(remediation, Phase.WITHDRAWN, "PolicyChanged", message, now)
    if not steps:
        return remediation
    if phase is Phase.VERIFYING:
        return _verify(remediation, situation)

    remedy, proposal = REMEDIES[remediation.spec.remedy], remediation.spec.proposal
    if not {f.identity for f in proposal.findings} & {f.identity for f in situation.findings}:
        message = "Withdrawn, since the cause is gone."
        return move(remediation, Phase.WITHDRAWN, "CauseGone", message, now)
    # One step more than a finding takes to close, so that a recovery is not called a change.
    recent = steps[-situation.persistence - 1 :]
    if len(recent) > situation.persistence and (
        remedy.outdated(proposal, situation.findings, recent)
        if phase is Phase.ACTIVE
        else not any(remedy.same_cause(proposal, step) for step in recent)
    ):
        message = "Withdrawn, since the fault is no longer the one that it was made for."
        return move(remediation, Phase.WITHDRAWN, "CauseChanged", message, now)

    if phase is Phase.PROPOSED:
        return _authorize(remediation, situation)
    if phase is Phase.APPLYING:
        return _observe(remediation, situation, now - remediation.status.last_transition_time)
    return remediation


def move(
    remediation: Remediation,
    phase: Phase,
    reason: str,
    message: str,
    now: datetime,
    **facts: object,
) -> Remediation:
    old = remediation.status
    since = old.last_transition_time if old and old.phase is phase else now
    status = RemediationStatus(
        phase=phase,
        reason=reason,
        message=message,
        last_transition_time=since,
        applied_at_step=old.applied_at_step if old else None,
        result=old.result if old else None,
    )
    return remediation.replace(status=status.replace(**facts))


def _proposed(remediation: Remediation, now: datetime) -> Remediation:
    proposal = remediation.spec.proposal
    message = (
        f"The plan is to {proposal.summary}. A step should go from {proposal.degraded_step_ms} ms "
        f"to {proposal.predicted_step_ms} ms."
    )
    return move(remediation, Phase.PROPOSED, JUST_PLANNED, message, now)


def _authorize(remediation: Remediation, situation: Situation) -> Remediation:
    mode, now = situation.mode, situation.now
    if mode is Mode.AUTO or (mode is Mode.APPROVE and remediation.spec.approved):
        message = "Asked all ranks to switch at one step."
        return move(remediation, Phase.APPLYING, "Authorized", message, now)
    if mode is Mode.APPROVE:
        message = "Waiting for approval: set spec.approved to true."
        return move(remediation, Phase.PROPOSED, "AwaitingApproval", message, now)
    message = "Not applied: the job is only observed."
    return move(remediation, Phase.PROPOSED, "Observing", message, now)


def _observe(remediation: Remediation, situation: Situation, waited: timedelta) -> Remediation:
    latest, now = situation.steps[-1], situation.now
    if REMEDIES[remediation.spec.remedy].observed(remediation.spec.proposal, latest):
        step = latest.directive.since_step
        message = f"All ranks switched at step {step}, with no restart."
        return move(remediation, Phase.VERIFYING, "Observed", message, now, applied_at_step=step)

    refusal = latest.directive.refusal
    if refusal and refusal.remediation == remediation.metadata.name:
        message = f"The ranks refused it ({refusal.reason})."
        return move(remediation, Phase.FAILED, "Refused", message, now)
    patience = max(_APPLY_TIME, _APPLY_STEPS * timedelta(milliseconds=latest.duration_ms))
    if waited > patience and len(situation.steps) >= _APPLY_STEPS:
        message = "Telemetry never showed it in force."
        return move(remediation, Phase.FAILED, "NeverObserved", message, now)
    return remediation


def _verify(remediation: Remediation, situation: Situation) -> Remediation:
    remedy, proposal = REMEDIES[remediation.spec.remedy], remediation.spec.proposal
    now = situation.now
    # The step of the switch overlaps the old plan's last one, so it is left out.
    latest_first = takewhile(lambda s: remedy.observed(proposal, s), reversed(situation.steps))
    trial = [step for step in latest_first if step.number > step.directive.since_step]
    trial = trial[:VERIFICATION_STEPS][::-1]

    if not remedy.observed(proposal, situation.steps[-1]):
        message = "The job stopped running it during verification."
        return move(remediation, Phase.INCONCLUSIVE, "Interrupted", message, now)
    if sum(not remedy.same_cause(proposal, step) for step in trial) > 1:
        message = "The fault changed during verification, so the gain cannot be told."
        return move(remediation, Phase.INCONCLUSIVE, "CauseChanged", message, now)
    if len(trial) < VERIFICATION_STEPS:
        return remediation

    result = remedy.measure(proposal, trial)
    figures = f"a step takes {result.step_ms} ms, against {result.without_remedy_ms} ms without it."
    if result.step_ms <= result.without_remedy_ms * (1 - LEAST_GAIN / 2):
        return move(
            remediation, Phase.ACTIVE, "Verified", f"It helps: {figures}", now, result=result
        )
    return move(remediation, Phase.REVERTED, "NoGain", f"No gain: {figures}", now, result=result)
