"""ReplanPipeline: reorder each rank's operations so that useful work hides a link's delay."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from paceline.api.diagnosis import Finding, FindingKind
from paceline.api.remediation import PipelinePlan, Proposal, Result
from paceline.pipeline import Order, Problem, lower_bound, makespan, peak_activations, plan
from paceline.remedies.base import Context, Declined
from paceline.remedies.stepwise import StepwiseRemedy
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


class ReplanPipeline(StepwiseRemedy):
    def unavailable(self, context: Context) -> str | None:
        step = context.steps[-1] if context.steps else None
        if step and step.cannot_replan:
            return step.cannot_replan
        return None if step and step.pipeline else _NO_PIPELINE

    def propose(
        self,
        findings: Sequence[Finding],
        steps: Sequence[Step],
        undecided: Sequence[Proposal],
        least_gain: float,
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

        # If the link changed under the last try and is now as it was, delegation changed it.
        delegate = not any(_plan(proposal).delegated_links for proposal in undecided)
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

    def observed(self, proposal: Proposal, step: Step) -> bool:
        return step.follows(_plan(proposal).order, _plan(proposal).delegated_links)

    def same_cause(self, proposal: Proposal, step: Step) -> bool:
        planned = _plan(proposal).link_delay_ms
        if not step.pipeline or len(planned) != len(_delays(step)):
            return False
        states = zip(*(replica.delegation for replica in step.pipeline.replicas), strict=True)
        expected = [
            now if "On" in state and _DELEGATED_DELAY * then < now < then else then
            for now, then, state in zip(_delays(step), planned, states, strict=True)
        ]
        return _alike(_delays(step), expected)

    def outdated(
        self,
        proposal: Proposal,
        findings: Sequence[Finding],
        steps: Sequence[Step],
        least_gain: float,
    ) -> bool:
        if not all(self.observed(proposal, step) for step in steps):
            return not any(self.same_cause(proposal, step) for step in steps)
        planned, replicas = _plan(proposal), typical_replicas(steps)
        timings, links = combined(replicas, max), _slow_links(findings, steps[-1], replicas)
        if not all(_alike(_delays(step), timings.link_delay_ms) for step in steps):
            return False  # it is still on the move
        if {link.identity for link in links} != {link.identity for link in proposal.findings}:
            return True
        if any(_alike(_delays(step), planned.link_delay_ms) for step in steps):
            return False
        model_ms, worth_ms = makespan(timings, planned.order), least_gain * typical_step_ms(steps)
        still_helps = makespan(timings, _pipeline(steps[-1]).own_order) - model_ms >= worth_ms
        return not still_helps or _better_order(steps, model_ms - worth_ms) is not None

    def measure(self, proposal: Proposal, steps: Sequence[Step]) -> Result:
        assert proposal.degraded_step_ms is not None
        old_model_now_ms = makespan(typical_timings(steps), _pipeline(steps[-1]).own_order)
        drift_ms = old_model_now_ms - _plan(proposal).old_model_ms
        return Result(
            step_ms=round(typical_step_ms(steps)),
            without_remedy_ms=round(proposal.degraded_step_ms + drift_ms),
        )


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
            "stage does, which no order can hide; it takes a better path"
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
