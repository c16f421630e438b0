"""ReplanPipeline: reorder each stage's operations so that useful work hides a link's delay."""

from collections.abc import Sequence
from dataclasses import replace

from paceline.api.diagnosis import Finding, FindingKind
from paceline.api.remediation import PipelinePlan, Proposal, Result
from paceline.pipeline import makespan, peak_activations, plan
from paceline.remedies.base import LEAST_GAIN, Declined
from paceline.telemetry.history import typical_step_ms, typical_timings
from paceline.telemetry.steps import Step

# A plan for too long a delay loses less than a plan for too short a one.
_DELAY_MARGIN = 1.05
# A link has changed when it moves by this share of the worst delay that was planned for.
_SAME_DELAY = 0.35


class ReplanPipeline:
    def unavailable(self, step: Step | None) -> str | None:
        if step and step.pipeline:
            return None
        return (step and step.cannot_replan) or "the job does not use AdaptiveSchedule"

    def propose(self, findings: Sequence[Finding], steps: Sequence[Step]) -> Proposal | Declined:
        links = tuple(finding for finding in findings if finding.kind is FindingKind.NETWORK)
        pipeline = steps[-1].pipeline
        if not links or pipeline is None:
            return Declined("it hides slow links, and no link is slow")

        timings = typical_timings(steps)
        padded = tuple(delay * _DELAY_MARGIN for delay in timings.link_delay_ms)
        order = plan(replace(timings, link_delay_ms=padded))
        # The model supplies only the difference. A real step also holds work that it does not see.
        old_model_ms = makespan(timings, pipeline.own_order)
        gain_ms = old_model_ms - makespan(timings, order)
        degraded_ms = typical_step_ms(steps)
        if gain_ms < LEAST_GAIN * degraded_ms:
            return Declined(
                f"no order within max_activations would gain {LEAST_GAIN:.0%} of a step; "
                "hiding a delay takes room for more activations"
            )
        return Proposal(
            summary=(
                f"reorder the pipeline to hide {' and '.join(link.place for link in links)}, "
                f"holding at most {max(map(peak_activations, order))} activations a stage"
            ),
            findings=links,
            degraded_step_ms=round(degraded_ms),
            predicted_step_ms=round(degraded_ms - gain_ms),
            pipeline=PipelinePlan(
                order=order,
                link_delay_ms=timings.link_delay_ms,
                old_model_ms=round(old_model_ms, 3),
            ),
        )

    def observed(self, proposal: Proposal, step: Step) -> bool:
        return step.directed_order == _plan(proposal).order

    def same_cause(self, proposal: Proposal, step: Step) -> bool:
        planned = _plan(proposal).link_delay_ms
        measured = step.pipeline.measured.link_delay_ms if step.pipeline else ()
        return len(measured) == len(planned) and all(
            abs(now - then) <= _SAME_DELAY * max(planned)
            for now, then in zip(measured, planned, strict=True)
        )

    def measure(self, proposal: Proposal, steps: Sequence[Step]) -> Result:
        pipeline = steps[-1].pipeline
        assert pipeline, "the plan was observed in these steps"
        old_model_now_ms = makespan(typical_timings(steps), pipeline.own_order)
        drift_ms = old_model_now_ms - _plan(proposal).old_model_ms
        return Result(
            step_ms=round(typical_step_ms(steps)),
            without_remedy_ms=round(proposal.degraded_step_ms + drift_ms),
        )


def _plan(proposal: Proposal) -> PipelinePlan:
    assert proposal.pipeline, "every ReplanPipeline proposal has a plan"
    return proposal.pipeline
