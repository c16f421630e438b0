"""Decides whether to propose a remedy, and records why not."""

from collections.abc import Sequence

from paceline.api.base import JOB_NAME_LABEL, JOB_UID_LABEL, Metadata
from paceline.api.job import RemedyAvailability, TrainingJob
from paceline.api.policy import Mode, RemedyName
from paceline.api.remediation import Proposal, Remediation, RemediationPhase, RemediationSpec
from paceline.policy.lifecycle import Situation
from paceline.remedies import REMEDIES
from paceline.remedies.base import Declined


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
    # A proposal is judged against the job as it runs unaided, so that must be measured first.
    if not situation.findings or busy or any(step.directed_order for step in recent):
        return available, None

    if failed := _failed_on_this_cause(name, situation, history):
        reason = f"{failed.metadata.name} ended as {failed.phase} on this fault"
        return available.replace(reason=reason), None
    answer = remedy.propose([f for f in situation.findings if not f.likely], recent)
    if isinstance(answer, Declined):
        return available.replace(reason=answer.reason), None
    # A fault that has just moved or ended leaves a mixture of steps. Wait for it to settle.
    return available, answer if all(remedy.same_cause(answer, step) for step in recent) else None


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


def _failed_on_this_cause(
    name: RemedyName, situation: Situation, history: Sequence[Remediation]
) -> Remediation | None:
    present = {finding.identity for finding in situation.findings}
    for remediation in history:
        proposal = remediation.spec.proposal
        if (
            remediation.spec.remedy is name
            and remediation.phase in (RemediationPhase.REVERTED, RemediationPhase.FAILED)
            and present & {finding.identity for finding in proposal.findings}
            and REMEDIES[name].same_cause(proposal, situation.steps[-1])
        ):
            return remediation
    return None
