"""Decides whether to propose a remedy, and records why not."""

from collections.abc import Sequence
from datetime import timedelta

from paceline.api.base import JOB_NAME_LABEL, JOB_UID_LABEL, Metadata
from paceline.api.job import RemedyAvailability, TrainingJob
from paceline.api.policy import MAX_PERSISTENCE_STEPS, Mode, RemedyName
from paceline.api.remediation import Proposal, Remediation, RemediationSpec
from paceline.api.remediation import RemediationPhase as Phase
from paceline.policy.lifecycle import Situation
from paceline.remedies import REMEDIES
from paceline.remedies.base import Declined
from paceline.telemetry.steps import Step

_REMEMBERED, _REMEMBERED_STEPS = timedelta(minutes=10), 200


def consider(
    name: RemedyName, situation: Situation, history: Sequence[Remediation]
) -> tuple[RemedyAvailability, Proposal | None]:
    """One remedy's standing with a job that has telemetry, and its proposal if it has one."""
    remedy, latest = REMEDIES[name], situation.steps[-1] if situation.steps else None
    off = "the policy's mode for it is Off" if situation.mode is Mode.OFF else None
    if reason := remedy.unavailable(latest) or off:
        return RemedyAvailability(name=name, available=False, reason=reason), None

    available = RemedyAvailability(name=name, available=True)
    recent = situation.steps[-situation.persistence :]
    busy = any(not remediation.phase.ended for remediation in history)
    if not situation.findings or busy or not _comparable(recent, history):
        return available, None

    tried = _tried_on_this_cause(name, situation, history)
    if failed := next((r for r in tried if r.phase in (Phase.REVERTED, Phase.FAILED)), None):
        reason = f"{failed.metadata.name} ended as {failed.phase} on this fault"
        return available.replace(reason=reason), None
    undecided = [r.spec.proposal for r in tried if r.phase is Phase.INCONCLUSIVE]
    answer = remedy.propose([f for f in situation.findings if not f.likely], recent, undecided)
    if isinstance(answer, Declined):
        return available.replace(reason=answer.reason), None

    # A fault that has just moved or ended leaves a mixture of steps. Wait for it to settle.
    needed = _steps_to_settle(situation, history)
    if sum(remedy.same_cause(answer, step) for step in situation.steps[-needed:]) == needed:
        return available, answer
    restless = f"faults have come and gone, so this one must first hold for {needed} steps"
    return available.replace(reason=restless if needed > len(recent) else None), None


def new_remediation(
    job: TrainingJob, remedy: RemedyName, proposal: Proposal, history: Sequence[Remediation]
) -> Remediation:
    """Names are counted, not random, so that a create that is sent twice makes one object."""
    owner = job.metadata
    taken = (remediation.metadata.name.rpartition("-r")[2] for remediation in history)
    number = 1 + max((int(suffix) for suffix in taken if suffix.isdecimal()), default=0)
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


def _comparable(steps: Sequence[Step], history: Sequence[Remediation]) -> bool:
    """A proposal is judged against the job as it runs unaided, or under a verified remedy."""
    return not any(step.directed_order for step in steps) or any(
        all(REMEDIES[r.spec.remedy].observed(r.spec.proposal, step) for step in steps)
        for r in history
        if r.phase is Phase.WITHDRAWN and r.status and r.status.result
    )


def _tried_on_this_cause(
    name: RemedyName, situation: Situation, history: Sequence[Remediation]
) -> list[Remediation]:
    present = {finding.identity for finding in situation.findings}
    return [
        remediation
        for remediation in history
        if remediation.spec.remedy is name
        and present & {finding.identity for finding in remediation.spec.proposal.findings}
        and REMEDIES[name].same_cause(remediation.spec.proposal, situation.steps[-1])
    ]


def _steps_to_settle(situation: Situation, history: Sequence[Remediation]) -> int:
    """It doubles with each recent remedy, after the first, that its fault did not outlast."""
    step = timedelta(milliseconds=situation.steps[-1].duration_ms)
    since = situation.now - max(_REMEMBERED, _REMEMBERED_STEPS * step)
    in_vain = sum(
        status.reason in ("CauseGone", "CauseChanged")
        and status.result is None
        and status.last_transition_time > since
        for remediation in history
        if (status := remediation.status)
    )
    return min(situation.persistence << max(0, in_vain - 1), MAX_PERSISTENCE_STEPS)
