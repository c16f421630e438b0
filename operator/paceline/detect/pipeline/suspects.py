"""What each part of a pipeline costs by being slower than its baseline.

Operations and transfers are timed apart from waiting, so a stage that only waits for the culprit
costs nothing here. Costs are worked out for the job's own plan, whichever plan ran: they then
describe the fault, and do not fall when a remedy hides it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from statistics import median_low

from paceline.api.diagnosis import Baseline, FindingKind, Loss
from paceline.pipeline import Gaps, Problem, makespan
from paceline.telemetry.steps import PipelineStep, Replica

# Smaller changes than these are within what a busy host does to the measurement.
_LINK_NOISE_MS = 1.0
_COMPUTE_NOISE = 1.02
_REMEMBERED_STEPS = 256

_Model = Callable[[Problem], float]


@dataclass(frozen=True)
class Suspect:
    kind: FindingKind
    stages: tuple[int, ...]
    ranks: tuple[int, ...]
    cost_ms: float
    evidence: str
    loss: Loss | None = None


def suspects(step: PipelineStep, baseline: Baseline) -> Sequence[Suspect]:
    """At most one for each place."""
    healthy = replace(
        step.measured,
        forward_ms=baseline.forward_ms,
        backward_ms=baseline.backward_ms,
        weight_ms=baseline.weight_ms,
        link_delay_ms=baseline.link_delay_ms,
        link_gap_ms=tuple(Gaps(ms, ms) for ms in baseline.link_gap_ms),
    )
    return _against(step, healthy)


@lru_cache(maxsize=_REMEMBERED_STEPS)  # a step stays among the recent ones for several turns
def _against(step: PipelineStep, healthy: Problem) -> Sequence[Suspect]:
    @cache
    def step_ms(timings: Problem) -> float:
        return makespan(timings, step.own_order)

    links = (s for replica in step.replicas for s in _slow_links(replica, healthy, step_ms))
    return *links, *_slow_stages(step.replicas, healthy, step_ms)


def _slow_links(replica: Replica, healthy: Problem, step_ms: _Model) -> Iterator[Suspect]:
    measured = replica.measured
    for link, usual in enumerate(healthy.link_delay_ms):
        delay, gaps = measured.link_delay_ms[link], measured.link_gap_ms[link]
        if delay <= usual + _LINK_NOISE_MS:
            continue
        evidence = f"a transfer takes {delay:.1f} ms against {usual:.1f} ms when healthy"
        narrowed = max(gaps) - max(healthy.link_gap_ms[link]) > (delay - usual) / 2
        if narrowed:
            evidence += f", and they queue: the link carries one in {max(gaps):.1f} ms"
        yield Suspect(
            FindingKind.NETWORK,
            (link, link + 1),
            replica.ranks[link : link + 2],
            step_ms(healthy.with_link(link, delay, gaps)) - step_ms(healthy),
            evidence,
            Loss.BANDWIDTH if narrowed else Loss.LATENCY,
        )


def _slow_stages(
    replicas: Sequence[Replica], healthy: Problem, step_ms: _Model
) -> Iterator[Suspect]:
    """What most stages share, such as longer sequences, is nobody's fault in particular."""
    stages = range(healthy.stages)
    usual = [healthy.microbatch_ms(stage) for stage in stages]
    factors = [
        (each.measured.microbatch_ms(stage) / usual[stage] if usual[stage] else 1.0, each, stage)
        for each in replicas
        for stage in stages
    ]
    common = max(1.0, median_low(factor for factor, _, _ in factors))
    shared = _scaled(healthy, [common for _ in stages])
    if common > _COMPUTE_NOISE:
        evidence = f"most stages compute {common - 1:.0%} longer than when healthy"
        yield Suspect(FindingKind.COMPUTE, (), (), step_ms(shared) - step_ms(healthy), evidence)

    for factor, replica, stage in factors:
        if factor > common * _COMPUTE_NOISE:
            slowed = _scaled(healthy, [factor if each == stage else common for each in stages])
            waits = replica.wait_ms
            evidence = (
                f"a microbatch takes {factor * usual[stage]:.1f} ms of compute against "
                f"{usual[stage]:.1f} ms when healthy; it waits {waits[stage]:.0f} ms a step, "
                f"and the other stages {median_low(waits[:stage] + waits[stage + 1 :]):.0f} ms"
            )
            cost = step_ms(slowed) - step_ms(shared)
            yield Suspect(FindingKind.COMPUTE, (stage,), (replica.ranks[stage],), cost, evidence)


def _scaled(problem: Problem, factors: Sequence[float]) -> Problem:
    def scale(times: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(ms * factor for ms, factor in zip(times, factors, strict=True))

    return replace(
        problem,
        forward_ms=scale(problem.forward_ms),
        backward_ms=scale(problem.backward_ms),
        weight_ms=scale(problem.weight_ms),
    )
