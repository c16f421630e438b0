"""Works out what a job's ranks must be told, so that they run what the remediations call for."""

from collections.abc import Sequence

from paceline.api.job import TrainingJob
from paceline.api.remediation import Remediation
from paceline.telemetry.steps import Step
from paceline.wire.directive import Directive, DirectiveError


def next_directive(
    job: TrainingJob, remediations: Sequence[Remediation], published: str, latest: Step | None
) -> Directive | None:
    """The directive to publish in place of `published`, or None if that one will do.

    It is decided by what the ranks are seen to run. So a lost or overwritten annotation is
    mended when it matters, and no counter has to be kept anywhere else.
    """
    order, name = None, ""
    for remediation in remediations:
        if remediation.phase.in_force and (plan := remediation.spec.proposal.pipeline):
            order, name = plan.order, remediation.metadata.name
    if latest and latest.directed_order == order:
        return None

    in_force = latest.directive.generation if latest else 0
    current = _own_directive(job, published)
    if current is None and latest is None and order is None:
        return None
    on_its_way = current is not None and current.generation > in_force
    if current and on_its_way and (current.pipeline_order, current.remediation) == (order, name):
        return None
    return Directive(
        job_uid=job.metadata.uid,
        attempt=job.status.attempt,
        generation=max(in_force, current.generation if current else 0) + 1,
        pipeline_order=order,
        remediation=name,
    )


def _own_directive(job: TrainingJob, text: str) -> Directive | None:
    try:
        directive = Directive.decode(text)
    except DirectiveError:
        return None
    own = (directive.job_uid, directive.attempt) == (job.metadata.uid, job.status.attempt)
    return directive if own else None
