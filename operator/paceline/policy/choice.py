"""Chooses which remedy to propose, and says of each other why not."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.api.base import JOB_NAME_LABEL, JOB_UID_LABEL, Metadata
from paceline.api.job import RemedyAvailability, TrainingJob
from paceline.api.policy import Mode, RemedyName
from paceline.api.remediation import Proposal, Remediation, RemediationSpec
from paceline.policy.gates import change_on_trial
from paceline.policy.inputs import JobInputs
from paceline.remedies import REMEDIES
from paceline.remedies.base import Context, Declined

_HORIZON_S = 3600
_FOR_REMOVING_THE_CAUSE, _FOR_A_GAMBLE = 1.5, 2 / 3


@dataclass(frozen=True)
class Choice:
    availability: dict[RemedyName, RemedyAvailability]
    proposed: Remediation | None = None


def worth(name: RemedyName, proposal: Proposal) -> float:
    """The share of the next hour that it should win back, less what it costs.

    A proposal with no step times is for a job that may stand still without it.
    """
    before, after = proposal.degraded_step_ms, proposal.predicted_step_ms
    gain = 1 - after / before if before and after else 1.0
    cost = proposal.evacuation.cost_seconds / _HORIZON_S if proposal.evacuation else 0.0
    if REMEDIES[name].removes_cause:
        gain *= _FOR_REMOVING_THE_CAUSE
    if REMEDIES[name].is_gamble:
        gain *= _FOR_A_GAMBLE
    return gain - cost


def choose(context: Context, history: Sequence[Remediation], inputs: JobInputs) -> Choice:
    states, offers, prospects = {}, {}, {}
    for name, remedy in REMEDIES.items():
        if context.pace or not remedy.instructions:  # else what was last said of it stands
            states[name], answer = _consider(name, context, history, inputs.mode(name))
            if isinstance(answer, Proposal):
                offers[name] = answer
            elif answer and answer.prospect and inputs.mode(name) is Mode.AUTO:
                prospects[name] = worth(name, answer.prospect)

    def defer(name: RemedyName, reason: str) -> None:
        states[name] = states[name].replace(reason=reason)
        del offers[name]

    for name in list(offers):
        others = [r for r in history if r.spec.remedy is not name]
        ahead = change_on_trial(name, others) or next((r for r in others if r.unjudged), None)
        if ahead and not REMEDIES[name].shared:
            defer(name, f"one change is verified at a time, and {ahead.metadata.name} is first")
    for awaited, prospect in prospects.items():
        for name in list(offers):
            if worth(name, offers[name]) < prospect and not REMEDIES[name].shared:
                defer(name, f"{awaited} may do better, and waits for a measurement")
    if not offers:
        return Choice(states)
    best = max(offers, key=lambda name: (not REMEDIES[name].restarts, worth(name, offers[name])))
    for name in offers.keys() - {best}:
        why = "this is the last resort" if REMEDIES[name].restarts else "it promises more"
        defer(name, f"{best} goes first, since {why}")
    return Choice(states, _new_remediation(context.job, best, offers[best], history))


def _consider(
    name: RemedyName, context: Context, history: Sequence[Remediation], mode: Mode | None
) -> tuple[RemedyAvailability, Proposal | Declined | None]:
    remedy = REMEDIES[name]
    unknown = any(set(remedy.instructions) - set(step.capabilities) for step in context.steps[-1:])
    too_old = "the job's training library is too old for it" if unknown else None
    off = "the policy's mode for it is Off" if mode is Mode.OFF else None
    if reason := remedy.unavailable(context) or too_old or off:
        return RemedyAvailability(name=name, available=False, reason=reason), None
    answer = remedy.propose(context, [r for r in history if r.spec.remedy is name])
    if isinstance(answer, Declined):
        return RemedyAvailability(name=name, available=True, reason=answer.reason), answer
    return RemedyAvailability(name=name, available=True), answer


def _new_remediation(
    job: TrainingJob, remedy: RemedyName, proposal: Proposal, history: Sequence[Remediation]
) -> Remediation:
    """Names are counted, not random, so that a create that is sent twice makes one object."""
    owner, number = job.metadata, 1 + max((r.number for r in history), default=0)
    return Remediation(
        metadata=Metadata(
            name=f"{owner.name}-r{number}",
            namespace=owner.namespace,
            labels={JOB_NAME_LABEL: owner.name, JOB_UID_LABEL: owner.uid},
        ),
        spec=RemediationSpec(
            job=owner.name, attempt=job.status.attempt, remedy=remedy, proposal=proposal
        ),
    )
