"""Works out what a job's ranks must be told, so that they run what the remediations call for."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from paceline.api.job import TrainingJob
from paceline.api.remediation import Remediation, RemediationPhase
from paceline.telemetry.steps import Step
from paceline.wire.directive import Directive, DirectiveError, Endpoint, Reduction


def next_directive(
    job: TrainingJob,
    remediations: Sequence[Remediation],
    published: str,
    latest: Step | None,
    ticket: Callable[[TrainingJob, int], str],
) -> Directive | None:
    """The directive to publish in place of `published`, or None if that one will do.

    It is decided by what the ranks are seen to run. So a lost or overwritten annotation is
    mended when it matters, and no counter has to be kept anywhere else. `ticket` admits that
    many of a job's nodes to the aggregators.
    """
    if any(remediation.unjudged for remediation in remediations):
        return None  # it may take over from the plan in force, with no step unaided between

    order, links, reduction, name = None, tuple[int, ...](), None, ""
    for remediation in (r for r in remediations if r.phase.in_force):
        if plan := remediation.spec.proposal.pipeline:
            order, links, name = plan.order, plan.delegated_links, remediation.metadata.name
        if sums := remediation.spec.proposal.reduction:
            name = remediation.metadata.name
            reduction = Reduction(
                mode=sums.mode,
                aggregators=tuple(Endpoint(a.address, a.port, a.share) for a in sums.aggregators),
                ticket=ticket(job, sums.nodes) if sums.aggregators else "",
            )

    in_force = latest.directive.generation if latest else 0
    current = _own_directive(job, published)
    unheard = current if current and current.generation > in_force else None
    wanted = Directive(
        job_uid=job.metadata.uid,
        attempt=job.status.attempt,
        generation=max(in_force, current.generation if current else 0) + 1,
        pipeline_order=order,
        delegated_links=links,
        reduction=reduction,
        remediation=name,
    )
    if unheard and replace(unheard, generation=wanted.generation) == wanted:
        return None
    if latest is None and current is None and not name:
        return None
    if latest and latest.follows(order, links, reduction.mode if reduction else "ring"):
        # Ranks that hear late of an ended remediation's plan would still switch to it.
        ended = {r.metadata.name for r in remediations if r.phase.ended}
        if not unheard or unheard.remediation not in ended or latest.directive.refusal:
            return None
    return wanted


def checkpoint_request(job: TrainingJob, remediations: Sequence[Remediation]) -> str | None:
    """What to publish while an evacuation waits for a checkpoint."""
    for remediation in remediations:
        plan = remediation.spec.proposal.evacuation
        if plan and plan.checkpoint and remediation.phase is RemediationPhase.APPLYING:
            return Directive(
                job_uid=job.metadata.uid,
                attempt=job.status.attempt,
                generation=remediation.number,
                remediation=remediation.metadata.name,
            ).encode()
    return None


def _own_directive(job: TrainingJob, text: str) -> Directive | None:
    try:
        directive = Directive.decode(text)
    except DirectiveError:
        return None
    own = (directive.job_uid, directive.attempt) == (job.metadata.uid, job.status.attempt)
    return directive if own else None
