"""Decides whether to propose a remedy, and records why not."""

from collections.abc import Sequence

from paceline.api.base import JOB_NAME_LABEL, JOB_UID_LABEL, Metadata
from paceline.api.job import RemedyAvailability, TrainingJob
from paceline.api.policy import Mode, RemedyName
from paceline.api.remediation import Proposal, Remediation, RemediationSpec
from paceline.remedies import REMEDIES
from paceline.remedies.base import Declined, Situation


def consider(
    name: RemedyName, situation: Situation, history: Sequence[Remediation]
) -> tuple[RemedyAvailability, Proposal | None]:
    """One remedy's standing with a job, and its proposal if it has one."""
    remedy = REMEDIES[name]
    off = "the policy's mode for it is Off" if situation.mode is Mode.OFF else None
    if reason := remedy.unavailable(situation) or off:
        return RemedyAvailability(name=name, available=False, reason=reason), None
    answer = remedy.offer(situation, [r for r in history if r.spec.remedy is name])
    if isinstance(answer, Declined):
        return RemedyAvailability(name=name, available=True, reason=answer.reason), None
    return RemedyAvailability(name=name, available=True), answer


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
