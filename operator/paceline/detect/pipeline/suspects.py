"""What each part of a pipeline costs by being slower than its baseline.

Operations and transfers are timed apart from waiting, so a stage that only waits for the culprit
costs nothing here. Costs are worked out for the job's own plan, whichever plan ran: they then
describe the fault, and do not fall when a remedy hides it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median_low

from paceline.api.diagnosis import Baseline, FindingKind
from paceline.pipeline import Problem, makespan
from paceline.telemetry.steps import PipelineStep

# Smaller changes than these are within what a busy host does to the measurement.
_LINK_NOISE_MS = 1.0
_COMPUTE_NOISE = 1.02


@dataclass(frozen=True)
class Suspect:
    kind: FindingKind
    stages: tuple[int, ...]
    cost_ms: float
    evidence: str


def suspects(step: PipelineStep, baseline: Baseline) -> Iterator[Suspect]:
    healthy = replace(
        step.measured,
        forward_ms=baseline.forward_ms,
        backward_ms=baseline.backward_ms,
        weight_ms=baseline.weight_ms,
        link_delay_ms=baseline.link_delay_ms,
    )
    yield from _slow_links(step, healthy)
    yield from _slow_stages(step, healthy)


def _slow_links(step: PipelineStep, healthy: Problem) -> Iterator[Suspect]:
    usual = healthy.link_delay_ms
    for link, delay in enumerate(step.measured.link_delay_ms):
        if delay > usual[link] + _LINK_NOISE_MS:
            slowed = replace(healthy, link_delay_ms=_with(usual, link, delay))
            evidence = f"a transfer takes {delay:.1f} ms against {usual[link]:.1f} ms when healthy"
            cost = _cost(step, slowed, healthy)
            yield Suspect(FindingKind.NETWORK, (link, link + 1), cost, evidence)


def _slow_stages(step: PipelineStep, healthy: Problem) -> Iterator[Suspect]:
    """What most stages share, such as longer sequences, is nobody's fault in particular."""
    stages = range(healthy.stages)
    now = [step.measured.microbatch_ms(stage) for stage in stages]
    usual = [healthy.microbatch_ms(stage) for stage in stages]
    factors = [ms / usual_ms if usual_ms else 1.0 for ms, usual_ms in zip(now, usual, strict=True)]
    common = max(1.0, median_low(factors))
    shared = _scaled(healthy, [common for _ in stages])
    if common > _COMPUTE_NOISE:
        evidence = f"most stages compute {common - 1:.0%} longer than when healthy"
        yield Suspect(FindingKind.COMPUTE, (), _cost(step, shared, healthy), evidence)

    for stage in stages:
        if factors[stage] > common * _COMPUTE_NOISE:
            slowed = _scaled(healthy, _with([common for _ in stages], stage, factors[stage]))
            others_wait = median_low(step.wait_ms[:stage] + step.wait_ms[stage + 1 :])
            evidence = (
                f"a microbatch takes {now[stage]:.1f} ms of compute against {usual[stage]:.1f} ms "
                f"when healthy; it waits {step.wait_ms[stage]:.0f} ms a step, "
                f"and the other stages {others_wait:.0f} ms"
            )
            yield Suspect(FindingKind.COMPUTE, (stage,), _cost(step, slowed, shared), evidence)


def _cost(step: PipelineStep, slowed: Problem, reference: Problem) -> float:
    return makespan(slowed, step.own_order) - makespan(reference, step.own_order)


def _with(values: Sequence[float], index: int, value: float) -> tuple[float, ...]:
    return (*values[:index], value, *values[index + 1 :])


def _scaled(problem: Problem, factors: Sequence[float]) -> Problem:
    def scale(times: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(ms * factor for ms, factor in zip(times, factors, strict=True))

    return replace(
        problem,
        forward_ms=scale(problem.forward_ms),
        backward_ms=scale(problem.backward_ms),
        weight_ms=scale(problem.weight_ms),
    )
