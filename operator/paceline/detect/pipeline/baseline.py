"""Learns what a healthy step of this job looks like."""

from collections.abc import Sequence

from paceline.api.diagnosis import Baseline
from paceline.pipeline import Problem, makespan
from paceline.telemetry.sources.steps import (
    Window,
    typical_replicas,
    typical_step_ms,
    typical_timings,
)
from paceline.telemetry.steps import Step, combined

WARM_UP_STEPS = 2
LEARNING_STEPS = 8
_CLEARLY_FASTER = 0.95
_ODD_TIMES, _ODD_MS = 5, 2


def fits(baseline: Baseline, step: Step) -> bool:
    """False when the job has built a different pipeline since the baseline was learned."""
    shape = step.pipeline and step.pipeline.measured
    sizes = (shape.stages, len(shape.link_delay_ms)) if shape else (0, 0)
    return (len(baseline.forward_ms), len(baseline.link_delay_ms)) == sizes


def learn(window: Window, known: Baseline | None) -> Baseline | None:
    """A first baseline, or a faster one."""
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
    nodes = [[window.hosts[rank].node for rank in each.ranks] for each in pipeline.replicas]
    timings = combined(_without_odd_link(typical_replicas(recent), nodes), max)
    lost_ms = makespan(measured, pipeline.own_order) - makespan(timings, pipeline.own_order)
    return Baseline(
        step_ms=round(max(step_ms - lost_ms, step_ms / 20), 3),
        forward_ms=timings.forward_ms,
        backward_ms=timings.backward_ms,
        weight_ms=timings.weight_ms,
        link_delay_ms=timings.link_delay_ms,
        link_gap_ms=tuple(map(max, timings.link_gap_ms)),
    )


def _without_odd_link(replicas: list[Problem], nodes: Sequence[Sequence[str]]) -> list[Problem]:
    """A link may be slow from the first step. It then stands out among those between nodes."""
    crossing = sorted(
        (timings.link_delay_ms[link], replica, link)
        for replica, timings in enumerate(replicas)
        for link in range(len(timings.link_delay_ms))
        if len({nodes[replica][end] for end in timings.link_ends(link)}) > 1
    )
    if len(crossing) < 2:
        return replicas
    *_, (usual_ms, _, _), (slowest_ms, replica, link) = crossing
    if slowest_ms <= _ODD_TIMES * usual_ms + _ODD_MS:
        return replicas
    mended = replicas[replica].with_link(link, usual_ms)
    return [*replicas[:replica], mended, *replicas[replica + 1 :]]
