"""Whether a proposal may go ahead now. All that it counts is in the job's Remediations."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from paceline.api.account import Answer
from paceline.api.job import PAUSED_ANNOTATION, TrainingJob
from paceline.api.policy import Mode, RemedyName, StragglerPolicySpec
from paceline.api.remediation import BUDGET_SPENT, Remediation
from paceline.api.remediation import RemediationPhase as Phase
from paceline.api.units import span
from paceline.policy.cluster_state import ClusterState
from paceline.remedies import REMEDIES
from paceline.remedies.base import Transition

_Hold = tuple[str, str]


def pause(job: TrainingJob, circumstances: ClusterState) -> str | None:
    if circumstances.all_paused:
        return "all jobs are paused"
    return f"the job has the annotation {PAUSED_ANNOTATION}" if job.paused else None


def authorize(
    proposed: Remediation,
    history: Sequence[Remediation],
    job: TrainingJob,
    policy: StragglerPolicySpec | None,
    circumstances: ClusterState,
    now: datetime,
) -> Transition | None:
    """None while a guard is being evaluated."""
    name = proposed.spec.remedy
    if not policy or policy.remedies.mode(name) is Mode.OBSERVE:
        return Transition(Phase.PROPOSED, "Observing", "Not applied: the job is only observed.")
    if policy.remedies.mode(name) is Mode.APPROVE:
        if proposed.time_in_phase(now) > span(policy.approval_timeout):
            message = f"Expired, since it did not go ahead within {policy.approval_timeout}."
            return Transition(Phase.WITHDRAWN, "Expired", message)
        if not proposed.spec.approved:
            message = "Waiting for approval: `paceline approve`, or set spec.approved to true."
            return Transition(Phase.PROPOSED, "AwaitingApproval", message)

    for reason, why in _holds(name, history, job, policy, circumstances, now):
        return Transition(Phase.PROPOSED, reason, f"Held, since {why}.")
    if any(g.covers(name) and g.query not in circumstances.guards for g in policy.guards):
        return None
    return Transition(Phase.APPLYING, "Authorized", REMEDIES[name].request(proposed.spec.proposal))


def change_on_trial(name: RemedyName, history: Sequence[Remediation]) -> Remediation | None:
    """The one that this remedy must wait for, since two gains at once cannot be told apart.

    A remedy that is verified without steps waits for none. A dead path would keep any other
    from ever being verified, and its own Remediations are parts of one plan.
    """
    if REMEDIES[name].preempts:
        return None
    return next((remediation for remediation in history if remediation.phase.on_trial), None)


def _holds(
    name: RemedyName,
    history: Sequence[Remediation],
    job: TrainingJob,
    policy: StragglerPolicySpec,
    circumstances: ClusterState,
    now: datetime,
) -> Iterator[_Hold]:
    if why := pause(job, circumstances):
        yield "Paused", why
    if circumstances.breaker:
        yield "BreakerOpen", f"the fleet's breaker is open: {circumstances.breaker}"
    for guard in (guard for guard in policy.guards if guard.covers(name)):
        reading = circumstances.guards.get(guard.query)
        if reading and reading.answer is Answer.SERIES:
            yield "GuardFiring", f"the guard {guard.name} fires"
        elif reading and reading.answer is Answer.UNKNOWN:
            yield "GuardUnknown", f"the guard {guard.name} cannot be evaluated: {reading.detail}"
    yield from _rationed(name, history, policy, now)
    if other := change_on_trial(name, history):
        yield "OneAtATime", f"{other.metadata.name} has yet to be verified"


def _rationed(
    name: RemedyName, history: Sequence[Remediation], policy: StragglerPolicySpec, now: datetime
) -> Iterator[_Hold]:
    rules = policy.remedies.of(name)
    own = (r.status for r in history if r.spec.remedy is name and r.status)
    started = [(status.started_at, status) for status in own if status.started_at]
    budget = rules.budget
    if sum(now - at < span(budget.per) for at, _ in started) >= budget.actions:
        yield BUDGET_SPENT, f"its budget of {budget.actions} in {budget.per} is spent"

    # A plan that was outgrown is replaced at once, or the job would run unaided in between.
    rests_from = (
        status.last_transition_time if status.phase.ended else at
        for at, status in started
        if not (status.reason == "CauseChanged" and status.result)
    )
    if (last := max(rests_from, default=None)) and now < (until := last + span(rules.cooldown)):
        yield "Cooldown", f"its cooldown of {rules.cooldown} lasts until {until:%H:%M:%S} UTC"
