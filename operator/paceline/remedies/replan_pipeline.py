"""ReplanPipeline: reorder each rank's operations so that useful work hides a link's delay.

A working plan looks like recovery, and a fault that ends by itself flatters a useless one. So the
links' own delays say whether the cause lasts, never the step time.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import takewhile
from statistics import median

from paceline.api.diagnosis import Finding, FindingKind
from paceline.api.policy import MAX_PERSISTENCE_STEPS
from paceline.api.remediation import PipelinePlan, Proposal, Remediation, Result
from paceline.api.remediation import RemediationPhase as Phase
from paceline.pipeline import Order, Problem, lower_bound, makespan, peak_activations, plan
from paceline.remedies.base import (
    LASTING_STEPS,
    VERIFICATION_STEPS,
    Cause,
    Context,
    Declined,
    Effects,
    Observation,
    Reason,
    Remedy,
    Ticket,
    switch_of,
)
from paceline.telemetry.sources.steps import typical_replicas, typical_step_ms, typical_timings
from paceline.telemetry.steps import PipelineStep, Step, combined

# A plan for too long a delay loses less than a plan for too short a one.
_DELAY_MARGIN = 1.05
# Shares of the worst delay. A link has changed when it moves by the first, and counts as healthy
# below the second.
_SAME_DELAY, _NO_DELAY = 0.35, 0.1
# Delegation may itself shorten a transfer, though hardly to less than this share.
_DELEGATED_DELAY = 0.25
_NO_PIPELINE = "the job reports no schedule of torch.distributed.pipelining"
_REMEMBERED, _REMEMBERED_STEPS = timedelta(minutes=10), 200


class ReplanPipeline(Remedy):
    instructions = "pipeline_order", "delegated_links"

    def unavailable(self, context: Context) -> str | None:
        step = context.steps[-1] if context.steps else None
        if step and step.cannot_replan:
            return step.cannot_replan
        return None if step and step.pipeline else _NO_PIPELINE

    def propose(
        self, context: Context, history: Sequence[Remediation]
    ) -> Proposal | Declined | None:
        recent = context.steps[-context.persistence :]
        busy = any(not remediation.phase.ended for remediation in history)
        no_cause = all(finding.path or finding.quiet_since for finding in context.findings)
        if no_cause or busy or not _comparable(recent, history):
            return None
        tried = [
            r
            for r in history
            if context.still_finds(r.spec.proposal) and _same_cause(r.spec.proposal, recent[-1])
        ]
        if failed := next((r for r in tried if r.ruled_out or r.phase is Phase.FAILED), None):
            return Declined(f"{failed.metadata.name} ended as {failed.phase} on this fault")

        # If the link changed under the last try and is now as it was, delegation changed it.
        delegate = not any(
            r.phase is Phase.INCONCLUSIVE and r.reason in ("CauseChanged", "Interrupted")
            for r in tried
            if _plan(r.spec.proposal).delegated_links
        )
        answer = _new_plan(context.findings, recent, delegate, context.least_gain)
        # A fault that has just moved or ended leaves a mixture of steps. Wait for it to settle.
        if isinstance(answer, Declined):
            of_links = any(f.kind is FindingKind.NETWORK and f.stages for f in context.findings)
            settled = all(_alike(_delays(step), _delays(recent[0])) for step in recent)
            return answer if settled or not of_links else None
        at_this_place = [r for r in history if r.spec.proposal.is_about(answer.findings)]
        flaps = any(finding.episodes for finding in answer.findings)
        needed = len(recent) if flaps else _steps_to_settle(context, at_this_place)
        if sum(_same_cause(answer, step) for step in context.steps[-needed:]) == needed:
            return answer
        restless = f"faults have come and gone, so this one must first hold for {needed} steps"
        return Declined(restless) if needed > len(recent) else None

    def effects(self, remediation: Remediation, ticket: Ticket) -> Effects:
        planned = _plan(remediation.spec.proposal)
        wanted = {"pipeline_order": planned.order, "delegated_links": planned.delegated_links}
        return Effects(instructions=wanted)

    def observe(self, remediation: Remediation, context: Context) -> Observation:
        phase, proposal, steps = remediation.phase, remediation.spec.proposal, context.steps
        if phase is not Phase.VERIFYING and not context.still_finds(proposal):
            return Observation(Cause.GONE)
        if not steps:
            return Observation(Cause.UNKNOWN)
        if steps[-1].cannot_replan:  # the job has begun to do something that depends on its order
            return Observation(obstacle=Reason("Unfit", steps[-1].cannot_replan))

        name = remediation.metadata.name
        trial = list(takewhile(lambda step: step.runs_wholly(name), reversed(steps)))
        flaps = any(f.episodes and proposal.answers(f) for f in context.findings)
        if flaps and (why := _too_costly_when_quiet(proposal, trial, context)):
            return Observation(Cause.GONE, detail=why)
        if flaps:  # it is judged by the episodes alone
            trial = [step for step in trial if _same_cause(proposal, step)]
        needed = VERIFICATION_STEPS if phase is Phase.VERIFYING else LASTING_STEPS
        trial = trial[:needed][::-1]
        # One step more than a finding takes to close, so that a recovery is not called a change.
        recent = steps[-context.persistence - 1 :]
        if flaps and any(_is_quiet(proposal, step) for step in recent):
            changed = False
        elif phase is Phase.VERIFYING and not flaps:
            changed = sum(not _same_cause(proposal, step) for step in trial) > 1
        else:
            changed = len(recent) > context.persistence and _outdated(remediation, recent, context)
        return replace(
            switch_of(remediation, steps[-1]),
            cause=Cause.CHANGED if changed else Cause.SAME,
            result=_measure(proposal, trial) if len(trial) == needed else None,
        )


def _new_plan(
    findings: Sequence[Finding], steps: Sequence[Step], delegate: bool, least_gain: float
) -> Proposal | Declined:
    if not (links := _slow_links(findings, steps[-1], typical_replicas(steps))):
        return Declined("it hides slow links, and no link is slow")

    # The model supplies only differences. A real step also holds work that it does not see.
    pipeline, timings = _pipeline(steps[-1]), typical_timings(steps)
    unseen_ms = typical_step_ms(steps) - makespan(timings, pipeline.order)
    old_model_ms = makespan(timings, pipeline.own_order)
    degraded_ms = old_model_ms + unseen_ms
    late_ms = min(median(map(_lost_to_late_receives, steps)), max(0.0, unseen_ms))
    order = _better_order(steps, old_model_ms + late_ms - least_gain * degraded_ms)
    if order is None or order == pipeline.own_order:
        return Declined(_why_no_order_helps(links, timings, least_gain))

    holder = "rank" if timings.stage_ranks else "stage"
    return Proposal(
        summary=(
            f"reorder the pipeline to hide {' and '.join(link.place for link in links)}, "
            f"holding at most {max(map(peak_activations, order))} activations a {holder}"
        ),
        findings=links,
        degraded_step_ms=round(degraded_ms),
        predicted_step_ms=round(makespan(timings, order) + unseen_ms - late_ms),
        pipeline=PipelinePlan(
            order=order,
            delegated_links=tuple(sorted(link.ranks[0] for link in links if delegate)),
            link_delay_ms=timings.link_delay_ms,
            link_gap_ms=tuple(map(max, timings.link_gap_ms)),
            old_model_ms=round(old_model_ms, 3),
        ),
    )


def _runs_throughout(remediation: Remediation, steps: Sequence[Step]) -> bool:
    return all(step.runs(remediation.metadata.name) for step in steps)


def _comparable(steps: Sequence[Step], history: Sequence[Remediation]) -> bool:
    """A proposal is judged against the job as it runs unaided, or under a plan that helps."""
    return not any(step.directed_order for step in steps) or any(
        (r.phase is Phase.WITHDRAWN and r.status and r.status.result)
        or (r.phase is Phase.INCONCLUSIVE and _hides_a_new_fault(r.spec.proposal, steps))
        for r in history
        if _runs_throughout(r, steps)
    )


def _hides_a_new_fault(proposal: Proposal, steps: Sequence[Step]) -> bool:
    """A link that it delegates does not count, since delegation may be what has slowed it."""
    planned, timings = _plan(proposal).link_delay_ms, typical_timings(steps)
    healthy_ms = _NO_DELAY * max(*planned, *timings.link_delay_ms)
    is_new = any(
        then < healthy_ms < now for then, now in zip(planned, timings.link_delay_ms, strict=True)
    )
    return is_new and typical_step_ms(steps) < makespan(timings, _pipeline(steps[-1]).own_order)


def _same_cause(proposal: Proposal, step: Step) -> bool:
    planned = _plan(proposal).link_delay_ms
    if not step.pipeline or len(planned) != len(_delays(step)):
        return False
    states = zip(*(replica.delegation for replica in step.pipeline.replicas), strict=True)
    expected = [
        now if "On" in state and _DELEGATED_DELAY * then < now < then else then
        for now, then, state in zip(_delays(step), planned, states, strict=True)
    ]
    return _alike(_delays(step), expected)


def _is_quiet(proposal: Proposal, step: Step) -> bool:
    planned_ms = max(_plan(proposal).link_delay_ms)
    return bool(step.pipeline) and max(_delays(step)) < _NO_DELAY * planned_ms


def _too_costly_when_quiet(proposal: Proposal, trial: Sequence[Step], context: Context) -> str:
    """A plan for a link that flaps is kept between episodes, unless it slows the job then."""
    quiet, baseline = [s for s in trial if _is_quiet(proposal, s)], context.job.status.baseline
    if not baseline or len(quiet) < VERIFICATION_STEPS:
        return ""
    costly = typical_step_ms(quiet[:VERIFICATION_STEPS]) > baseline.step_ms * (
        1 + context.least_gain
    )
    return "the link is quiet, and the plan slows the job while it is" * costly


def _outdated(remediation: Remediation, steps: Sequence[Step], context: Context) -> bool:
    """A verified plan is kept through any change that no other plan would gain from."""
    proposal = remediation.spec.proposal
    if remediation.phase is not Phase.ACTIVE or not _runs_throughout(remediation, steps):
        return not any(_same_cause(proposal, step) for step in steps)
    planned, replicas = _plan(proposal), typical_replicas(steps)
    timings, links = combined(replicas, max), _slow_links(context.findings, steps[-1], replicas)
    if not all(_alike(_delays(step), timings.link_delay_ms) for step in steps):
        return False  # it is still changing
    if {link.identity for link in links} != {link.identity for link in proposal.findings}:
        return True
    if any(_alike(_delays(step), planned.link_delay_ms) for step in steps):
        return False
    model_ms = makespan(timings, planned.order)
    worth_ms = context.least_gain * typical_step_ms(steps)
    still_helps = makespan(timings, _pipeline(steps[-1]).own_order) - model_ms >= worth_ms
    return not still_helps or _better_order(steps, model_ms - worth_ms) is not None


def _measure(proposal: Proposal, steps: Sequence[Step]) -> Result:
    assert proposal.degraded_step_ms is not None
    old_model_now_ms = makespan(typical_timings(steps), _pipeline(steps[-1]).own_order)
    drift_ms = old_model_now_ms - _plan(proposal).old_model_ms
    return Result(
        step_ms=round(typical_step_ms(steps)),
        without_remedy_ms=round(proposal.degraded_step_ms + drift_ms),
    )


def _steps_to_settle(context: Context, history: Sequence[Remediation]) -> int:
    """It doubles with each recent plan, after the first, whose fault ended before its trial did."""
    step = timedelta(milliseconds=context.steps[-1].duration_ms)
    since = context.now - max(_REMEMBERED, _REMEMBERED_STEPS * step)
    in_vain = sum(
        status.reason in ("CauseGone", "CauseChanged")
        and status.result is None
        and status.last_transition_time > since
        for remediation in history
        if (status := remediation.status)
    )
    return min(context.persistence << max(0, in_vain - 1), MAX_PERSISTENCE_STEPS)


def _slow_links(
    findings: Sequence[Finding], step: Step, typical: Sequence[Problem]
) -> tuple[Finding, ...]:
    """A finding outlasts its fault by a few steps, so the links are looked at afresh."""
    delays = {
        rank: delay
        for replica, timings in zip(_pipeline(step).replicas, typical, strict=True)
        for rank, delay in zip(replica.ranks, timings.link_delay_ms, strict=False)
    }
    return tuple(
        finding
        for finding in findings
        if finding.kind is FindingKind.NETWORK
        and finding.stages
        and delays.get(finding.ranks[0], 0) > _NO_DELAY * max(delays.values())
    )


def _lost_to_late_receives(step: Step) -> float:
    """A late receive pays for a slow link twice, which the model leaves out and a plan mends.

    Lost bandwidth is paid once however early the receive, so nothing is counted on there.
    """
    pipeline = _pipeline(step)
    if any(map(any, pipeline.measured.link_gap_ms)):
        return 0.0
    spans = [
        wait_ms + replica.measured.microbatches * replica.measured.rank_ms(rank)
        for replica in pipeline.replicas
        if replica.late_receives
        for rank, wait_ms in enumerate(replica.wait_ms)
    ]
    return max(0.0, max(spans) - makespan(pipeline.measured, pipeline.order)) if spans else 0.0


def _better_order(steps: Sequence[Step], at_most_ms: float) -> Order | None:
    """A plan for the longest recent delays, if it is that quick under the typical ones."""
    timings = typical_timings(steps)
    if lower_bound(timings) > at_most_ms:
        return None
    longest = combined([_pipeline(step).measured for step in steps], max).link_delay_ms
    order = plan(replace(timings, link_delay_ms=tuple(ms * _DELAY_MARGIN for ms in longest)))
    return order if makespan(timings, order) <= at_most_ms else None


def _why_no_order_helps(links: Sequence[Finding], timings: Problem, least_gain: float) -> str:
    """With no measured figure in it, or the job's status would be rewritten at every step."""
    busiest_ms = max(map(timings.rank_ms, range(timings.ranks)))

    def microbatch_ms(link: int) -> float:
        return timings.transfers_over(link) * max(timings.link_gap_ms[link])

    if narrow := [link for link in links if microbatch_ms(link.stages[0]) > busiest_ms]:
        return (
            f"{narrow[0].place} has lost bandwidth: it needs longer for a microbatch than any "
            "stage does. No order can hide that, so the link needs mending"
        )
    if min(timings.max_activations) >= timings.microbatches * timings.stages // timings.ranks:
        return f"no order would gain {least_gain:.0%} of a step"
    return (
        f"no order within max_activations would gain {least_gain:.0%} of a step; "
        "hiding a delay takes room for more activations"
    )


def _alike(measured: Sequence[float], expected: Sequence[float]) -> bool:
    tolerance = _SAME_DELAY * max(expected)
    return all(abs(now - then) <= tolerance for now, then in zip(measured, expected, strict=True))


def _delays(step: Step) -> tuple[float, ...]:
    return _pipeline(step).measured.link_delay_ms


def _pipeline(step: Step) -> PipelineStep:
    assert step.pipeline, "the remedy is unavailable to any other job"
    return step.pipeline


def _plan(proposal: Proposal) -> PipelinePlan:
    assert proposal.pipeline, "every ReplanPipeline proposal has a plan"
    return proposal.pipeline
