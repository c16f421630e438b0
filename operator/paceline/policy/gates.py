"""Whether a proposal may go ahead now. All that it counts is in the job's Remediations."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from paceline.api.account import Answer
from paceline.api.pause import Pause
from paceline.api.policy import Mode, RemedyName, StragglerPolicySpec
from paceline.api.remediation import BUDGET_SPENT, Remediation
from paceline.api.units import span
from paceline.policy.inputs import JobInputs
from paceline.remedies import REMEDIES
from paceline.remedies.base import Reason

_Hold = tuple[str, str]
_FIRST_BACK_OFF, _REVERTS_REMEMBERED = timedelta(minutes=1), timedelta(hours=1)


def pause(inputs: JobInputs, now: datetime) -> str | None:
    """As a clause."""
    if inputs.cluster.all_paused:
        return f"all jobs are paused{(inputs.cluster.pause or Pause()).details}"
    return f"the job is paused{own.details}" if (own := inputs.job.pause(now)) else None


def hold(
    proposed: Remediation, history: Sequence[Remediation], inputs: JobInputs, now: datetime
) -> Reason | None:
    """The first reason why it may not go ahead."""
    name, policy = proposed.spec.remedy, inputs.policy
    if not policy or inputs.mode(name) is Mode.OBSERVE:
        return Reason("Observing", "Not applied: the job is only observed.")
    if inputs.mode(name) is Mode.APPROVE and not proposed.spec.approved:
        message = "Waiting for approval: `paceline approve`, or set spec.approved to true."
        return Reason("AwaitingApproval", message)
    for word, why in _brakes(proposed, history, inputs, policy, now):
        return Reason(word, f"Held, since {why}.")
    return None


def awaits_guards(name: RemedyName, inputs: JobInputs) -> bool:
    guards = inputs.policy.guards_of(name) if inputs.policy else ()
    return any(guard.query not in inputs.cluster.guards for guard in guards)


def change_on_trial(name: RemedyName, history: Sequence[Remediation]) -> Remediation | None:
    """The one that this remedy must wait for, since two gains at once cannot be told apart.

    A shared remedy waits for none. A dead path would keep any other from ever being verified, and
    its own Remediations are parts of one plan.
    """
    if REMEDIES[name].shared:
        return None
    return next((remediation for remediation in history if remediation.phase.on_trial), None)


def _brakes(
    proposed: Remediation,
    history: Sequence[Remediation],
    inputs: JobInputs,
    policy: StragglerPolicySpec,
    now: datetime,
) -> Iterator[_Hold]:
    name = proposed.spec.remedy
    if why := pause(inputs, now):
        yield "Paused", why
    if inputs.cluster.breaker:
        yield "BreakerOpen", f"the fleet's breaker is open: {inputs.cluster.breaker}"
    for guard in policy.guards_of(name):
        reading = inputs.cluster.guards.get(guard.query)
        if reading and reading.answer is Answer.SERIES:
            yield "GuardFiring", f"the guard {guard.name} fires"
        elif reading and reading.answer is Answer.UNKNOWN:
            yield "GuardUnknown", f"the guard {guard.name} cannot be evaluated: {reading.detail}"
    yield from _rationed(name, history, policy, now)
    yield from _backing_off(proposed, history, now)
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


def _backing_off(
    proposed: Remediation, history: Sequence[Remediation], now: datetime
) -> Iterator[_Hold]:
    remedy, findings = proposed.spec.remedy, proposed.spec.proposal.findings
    own = (r for r in history if r.spec.remedy is remedy and r.spec.proposal.is_about(findings))
    ended = (r.status.last_transition_time for r in own if r.status and r.reason == "NoGain")
    if len(reverts := [at for at in ended if now - at < _REVERTS_REMEMBERED]) > 1:
        until = max(reverts) + _FIRST_BACK_OFF * 2 ** min(len(reverts) - 2, 5)
        if now < until:
            why = f"it has gained nothing {len(reverts)} times within an hour"
            yield "BackOff", f"{why}, and so waits until {until:%H:%M:%S} UTC"
