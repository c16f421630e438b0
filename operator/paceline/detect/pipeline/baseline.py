"""Learns what a healthy step of this job looks like."""

from collections.abc import Sequence

from paceline.api.diagnosis import Baseline
from paceline.telemetry.history import typical_step_ms, typical_timings
from paceline.telemetry.steps import Step

WARM_UP_STEPS = 2
LEARNING_STEPS = 8
_CLEARLY_FASTER = 0.95


def fits(baseline: Baseline, step: Step) -> bool:
    """False when the job has built a different pipeline since the baseline was learned."""
    return len(baseline.forward_ms) == (step.pipeline.measured.stages if step.pipeline else 0)


def learn(steps: Sequence[Step], known: Baseline | None) -> Baseline | None:
    """A first baseline, or a better one. It never rises, so a lasting fault stays a fault."""
    recent = steps[-LEARNING_STEPS:]
    if len(recent) < LEARNING_STEPS or recent[0].number < WARM_UP_STEPS:
        return known
    if any(step.directed_order for step in recent):
        return known
    if known and any(step.duration_ms > _CLEARLY_FASTER * known.step_ms for step in recent):
        return known

    step_ms = round(typical_step_ms(recent), 3)
    if recent[-1].pipeline is None:
        return Baseline(step_ms=step_ms)
    timings = typical_timings(recent)
    return Baseline(
        step_ms=step_ms,
        forward_ms=timings.forward_ms,
        backward_ms=timings.backward_ms,
        weight_ms=timings.weight_ms,
        link_delay_ms=timings.link_delay_ms,
    )
