"""The life cycle that every remedy shares. No other module moves a Remediation.

    Proposed > Applying > Verifying > Active > Withdrawn
                  |           |         |
                Failed   Inconclusive  Reverted

A remedy says what it observes, and the gates say whether it may go ahead.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from statistics import median

from paceline.api.job import TrainingJobStatus
from paceline.api.policy import Mode
from paceline.api.remediation import (
    BY_HAND,
    JUST_PLANNED,
    REGRESSED,
    REJECTED,
    SLOWER,
    Proposal,
    Remediation,
    RemediationStatus,
    Result,
)
from paceline.api.remediation import RemediationPhase as Phase
from paceline.api.units import in_words, span
from paceline.policy import gates
from paceline.policy.choice import worth
from paceline.policy.inputs import JobInputs
from paceline.remedies import REMEDIES, effects_of
from paceline.remedies.base import LASTING_STEPS, Cause, Context, Deadline, Observation, Reason

# A time or a count of steps, whichever is longer. A busy kubelet may take a minute to project an
# annotation, and the ranks a few steps to agree.
TRIAL_LIMITS = {
    Phase.APPLYING: (timedelta(minutes=2), 10),
    Phase.VERIFYING: (timedelta(minutes=5), 60),
}
_UNJUDGED_LIMIT, _IDLE_LIMIT = timedelta(minutes=2), timedelta(days=1)
_NEVER_OBSERVED = Reason("NeverObserved", "Telemetry never showed it in force.")


@dataclass(frozen=True)
class _Transition:
    phase: Phase
    reason: str
    message: str
    applied_at_step: int | None = None
    result: Result | None = None


def advance(
    remediations: Sequence[Remediation], context: Context, inputs: JobInputs
) -> tuple[Remediation, ...]:
    """Each after at most one transition."""
    after, ready, now = list(remediations), [], context.now
    for index, remediation in enumerate(remediations):
        if remediation.phase.ended:
            continue
        if not (transition := _by_order(remediation, inputs, now)):
            seen = REMEDIES[remediation.spec.remedy].observe(remediation, context)
            transition = _by_evidence(remediation, seen, context) or _by_deadline(
                remediation, seen, context, inputs
            )
            if not transition and remediation.phase is Phase.PROPOSED and seen.cause is Cause.SAME:
                ready.append(index)
        after[index] = _moved(remediation, transition, now)

    for index in sorted(ready, key=lambda i: -worth(after[i].spec.remedy, after[i].spec.proposal)):
        after[index] = _moved(after[index], _authorize(after[index], after, inputs, now), now)

    if first := next((r for r in after if r.phase.on_trial and _is_shared(r)), None):
        superseded = _inconclusive("Superseded", f"{first.metadata.name} goes first")
        for index, remediation in enumerate(after):
            # A restart cannot be taken back, so it is seen through.
            restarts = REMEDIES[remediation.spec.remedy].restarts
            if remediation.phase.on_trial and not (_is_shared(remediation) or restarts):
                after[index] = _moved(remediations[index], superseded, now)

    for index, remediation in enumerate(after):
        if successor := _successor(remediation, after):
            replaced = _withdrawn("Replaced", f"{successor.metadata.name} has taken its place")
            after[index] = _moved(remediations[index], replaced, now)
    return tuple(after)


def end_if_outlived(
    remediation: Remediation, status: TrainingJobStatus, now: datetime
) -> Remediation:
    same_pods = remediation.spec.attempt == status.attempt and not status.is_requeued
    current = same_pods or effects_of(remediation).avoided_nodes
    if remediation.phase.ended or (current and not status.phase.ended):
        return remediation
    message = "The attempt that it was made for has ended."
    if status.is_requeued:
        message = "The job has gone back to its queue."
    return _moved(remediation, _Transition(Phase.WITHDRAWN, "AttemptEnded", message), now)


def _by_order(remediation: Remediation, inputs: JobInputs, now: datetime) -> _Transition | None:
    """What people have asked for, which needs no evidence."""
    phase, name = remediation.phase, remediation.spec.remedy
    if remediation.status is None:
        return _Transition(Phase.PROPOSED, JUST_PLANNED, _in_words(remediation.spec.proposal))
    if remediation.spec.rejected or remediation.metadata.name in inputs.job.reverts:
        if phase.in_force:
            return _Transition(Phase.REVERTED, BY_HAND, "Reverted by hand.")
        return _Transition(Phase.WITHDRAWN, REJECTED, "Rejected by hand.")
    if (mode := inputs.mode(name)) is Mode.OFF or (mode is Mode.OBSERVE and phase.in_force):
        return _withdrawn("PolicyChanged", f"the policy's mode is now {mode}")
    if phase is Phase.APPLYING and REMEDIES[name].restarts and (why := gates.pause(inputs, now)):
        return _Transition(Phase.WITHDRAWN, "Paused", f"Withdrawn before the restart, since {why}.")
    return None


def _by_evidence(
    remediation: Remediation, seen: Observation, context: Context
) -> _Transition | None:
    phase, hang = remediation.phase, context.hang
    if seen.cause is Cause.GONE:
        return _withdrawn("CauseGone", seen.detail or "the cause is gone")
    if seen.failure:
        return _Transition(Phase.FAILED, *seen.failure)
    if seen.obstacle:
        return _withdrawn(*seen.obstacle)
    # A shared remedy needs no steps for its trial, and may be what ends the hang.
    needs_steps = phase.on_trial and not _is_shared(remediation)
    if hang and needs_steps and not remediation.spec.proposal.answers(hang):
        return _inconclusive("JobHangs", "The job hangs")
    if phase is Phase.VERIFYING and seen.applied is False:
        return _inconclusive("Interrupted", "The job stopped running it during verification")
    if phase is Phase.VERIFYING and seen.cause is Cause.CHANGED:
        return _inconclusive("CauseChanged", "The fault changed during verification")
    if seen.cause is Cause.CHANGED:
        return _withdrawn("CauseChanged", "the fault is no longer the one that it was made for")
    if phase is Phase.APPLYING and seen.applied:
        reason = "Restarting" if REMEDIES[remediation.spec.remedy].restarts else "Observed"
        return _Transition(Phase.VERIFYING, reason, seen.detail, seen.applied_at_step)
    if seen.waiting and remediation.reason != seen.waiting.word:
        return _Transition(phase, *seen.waiting)
    return _by_gain(remediation, seen, context) if phase.in_force else None


def _by_gain(remediation: Remediation, seen: Observation, context: Context) -> _Transition | None:
    """It must win half the least gain to be verified, and stays until it wins nothing."""
    phase, helps, detail, result = remediation.phase, seen.helps, seen.detail, seen.result
    if result and phase is not Phase.APPLYING:
        helps = result.gains(context.least_gain / 2 if phase is Phase.VERIFYING else 0)
        detail = (
            f"a step takes {result.step_ms} ms, against {result.without_remedy_ms} ms without it"
        )
    if helps is False and phase is Phase.ACTIVE and result:
        return _Transition(
            Phase.REVERTED, REGRESSED, f"It no longer helps: {detail}.", result=result
        )
    if helps is False:
        return _Transition(Phase.REVERTED, "NoGain", f"No gain: {detail}.", result=result)
    if helps and phase is Phase.VERIFYING:
        return _Transition(Phase.ACTIVE, "Verified", f"It helps: {detail}.", result=result)
    return _by_pace(remediation, context) if phase is Phase.ACTIVE else None


def _by_pace(remediation: Remediation, context: Context) -> _Transition | None:
    """A remedy that is kept while steps stay slower no longer counts as the fault's answer."""
    status, proposal = remediation.status, remediation.spec.proposal
    recent = context.pace.steps_ms[-LASTING_STEPS:] if context.pace else ()
    assert status, "an active one has a status"
    then_ms = status.result.step_ms if status.result else proposal.degraded_step_ms
    since_active = remediation.time_in_phase(context.now) >= timedelta(milliseconds=sum(recent))
    if not (then_ms and len(recent) == LASTING_STEPS and since_active):
        return None
    slow_ms, then = then_ms * (1 + context.policy.slowdown_share), "before it"
    if status.result:
        then = "when it was verified"
    times = f"a step takes {median(recent):.0f} ms, against {then_ms} ms {then}"
    if status.reason == SLOWER:
        recovered = median(recent) < slow_ms
        return _Transition(Phase.ACTIVE, "Verified", f"It helps: {times}.") if recovered else None
    another_fault = status.result and (context.unanswered or context.has_later_fault(remediation))
    if (
        min(recent) >= slow_ms
        and any(map(proposal.answers, context.findings))
        and not another_fault
    ):
        return _Transition(
            Phase.ACTIVE, SLOWER, f"It stays in force, but the job is slower: {times}."
        )
    return None


def _by_deadline(
    remediation: Remediation, seen: Observation, context: Context, inputs: JobInputs
) -> _Transition | None:
    phase, waited = remediation.phase, remediation.time_in_phase(context.now)
    if phase is Phase.PROPOSED:
        limit = _UNJUDGED_LIMIT if remediation.unjudged else _IDLE_LIMIT
        if inputs.mode(remediation.spec.remedy) is Mode.APPROVE and not remediation.unjudged:
            limit = span(context.policy.approval_timeout)
        message = f"Expired, since it did not go ahead within {in_words(limit)}."
        return _Transition(Phase.WITHDRAWN, "Expired", message) if waited > limit else None
    if phase is Phase.ACTIVE:
        health = context.job.status.condition("Healthy")
        unknown_for = (
            health and health.status == "Unknown" and context.now - health.last_transition_time
        )
        if seen.cause is Cause.UNKNOWN and unknown_for and unknown_for > _IDLE_LIMIT:
            return _withdrawn(
                "NoTelemetry", f"it has not been measured for {in_words(_IDLE_LIMIT)}"
            )
        return None

    limit, failure = seen.deadline or _trial_deadline(remediation, seen, context)
    if waited <= limit or (inputs.cluster.rehearsal and phase is Phase.APPLYING):
        return None
    if failure:
        return _Transition(Phase.FAILED, *failure)
    return _inconclusive("TimedOut", f"No verdict came within {in_words(limit)}")


def _trial_deadline(remediation: Remediation, seen: Observation, context: Context) -> Deadline:
    least, steps = TRIAL_LIMITS[remediation.phase]
    known_ms = (
        remediation.spec.proposal.degraded_step_ms or 0,
        context.pace.step_ms if context.pace else 0,
    )
    limit = max(least, steps * timedelta(milliseconds=max(known_ms)))
    return Deadline(limit, _NEVER_OBSERVED if seen.applied is False else None)


def _authorize(
    proposed: Remediation, history: Sequence[Remediation], inputs: JobInputs, now: datetime
) -> _Transition | None:
    name = proposed.spec.remedy
    if held := gates.hold(proposed, history, inputs, now):
        return _Transition(Phase.PROPOSED, *held)
    if gates.awaits_guards(name, inputs):
        return None
    return _Transition(Phase.APPLYING, "Authorized", REMEDIES[name].request(proposed.spec.proposal))


def _moved(remediation: Remediation, to: _Transition | None, now: datetime) -> Remediation:
    if not to:
        return remediation
    old = remediation.status
    known_step = old.applied_at_step if old else None
    status = RemediationStatus(
        phase=to.phase,
        reason=to.reason,
        message=to.message,
        last_transition_time=old.last_transition_time if old and old.phase is to.phase else now,
        started_at=(old and old.started_at) or (now if to.phase is Phase.APPLYING else None),
        applied_at_step=known_step if to.applied_at_step is None else to.applied_at_step,
        result=to.result or (old.result if old else None),
    )
    return remediation if status == old else remediation.replace(status=status)


def _successor(remediation: Remediation, every: Sequence[Remediation]) -> Remediation | None:
    name = remediation.spec.remedy
    if not (REMEDIES[name].hands_over and remediation.phase is Phase.ACTIVE):
        return None
    later = (r for r in every if r.spec.remedy is name and r.number > remediation.number)
    return next((r for r in later if r.phase is Phase.ACTIVE), None)


def _is_shared(remediation: Remediation) -> bool:
    return REMEDIES[remediation.spec.remedy].shared


def _withdrawn(reason: str, why: str) -> _Transition:
    return _Transition(Phase.WITHDRAWN, reason, f"Withdrawn, since {why}.")


def _inconclusive(reason: str, why: str) -> _Transition:
    return _Transition(Phase.INCONCLUSIVE, reason, f"{why}, so the gain cannot be told.")


def _in_words(proposal: Proposal) -> str:
    before, after = proposal.degraded_step_ms, proposal.predicted_step_ms
    prediction = f" A step should go from {before} ms to {after} ms." if before and after else ""
    return f"The plan is to {proposal.summary}.{prediction}"
