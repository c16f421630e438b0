"""Learns what a healthy step of this job looks like."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from paceline.api.diagnosis import Baseline
from paceline.pipeline import Problem, makespan
from paceline.telemetry.history import Window, typical_step_ms, typical_timings
from paceline.telemetry.steps import Step

WARM_UP_STEPS = 2
LEARNING_STEPS = 8
_CLEARLY_FASTER = 0.95
_ODD_TIMES, _ODD_MS = 5, 2


def fits(baseline: Baseline, step: Step) -> bool:
    """False when the job has built a different pipeline since the baseline was learned."""
    return len(baseline.forward_ms) == (step.pipeline.measured.stages if step.pipeline else 0)


def learn(window: Window, known: Baseline | None) -> Baseline | None:
    """A first baseline, or a better one. It never rises, so a lasting fault stays a fault."""
    recent = window.steps[-LEARNING_STEPS:]
    if len(recent) < LEARNING_STEPS or recent[0].number < WARM_UP_STEPS:
        return known
    if any(step.directed_order for step in recent):
        return known
    if known and any(step.duration_ms > _CLEARLY_FASTER * known.step_ms for step in recent):
        return known

    step_ms, pipeline = typical_step_ms(recent), recent[-1].pipeline
    if pipeline is None:
        return Baseline(step_ms=round(step_ms, 3))
    measured = typical_timings(recent)
    timings = _without_odd_link(measured, [window.hosts[rank].node for rank in pipeline.ranks])
    lost_ms = makespan(measured, pipeline.own_order) - makespan(timings, pipeline.own_order)
    return Baseline(
        step_ms=round(max(step_ms - lost_ms, step_ms / 20), 3),
        forward_ms=timings.forward_ms,
        backward_ms=timings.backward_ms,
        weight_ms=timings.weight_ms,
        link_delay_ms=timings.link_delay_ms,
    )


def _without_odd_link(timings: Problem, nodes: Sequence[str]) -> Problem:
    """A link may be slow from the first step. It then stands out among those between nodes."""
    delays = list(timings.link_delay_ms)
    crossing = [link for link, (a, b) in enumerate(pairwise(nodes)) if a != b]
    if len(crossing) > 1:
        *_, second, slowest = sorted(crossing, key=delays.__getitem__)
        if delays[slowest] > _ODD_TIMES * delays[second] + _ODD_MS:
            delays[slowest] = delays[second]
    return replace(timings, link_delay_ms=tuple(delays))
