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
_REMEMBERED_STEPS = 128

_Model = Callable[[Problem], float]


@dataclass(frozen=True)
class Suspect:
    kind: FindingKind
    stages: tuple[int, ...]
    ranks: tuple[int, ...]
    cost_ms: float
    evidence: str
    loss: Loss | None = None
    inseparable: bool = False
    """One of the ranks is slow, or what joins them is, and the others only wait for it."""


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


@lru_cache(maxsize=_REMEMBERED_STEPS)  # a step stays among the recent ones for several passes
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
            tuple(replica.ranks[end] for end in measured.link_ends(link)),
            step_ms(healthy.with_link(link, delay, gaps)) - step_ms(healthy),
            evidence,
            Loss.BANDWIDTH if narrowed else Loss.LATENCY,
        )


def _slow_stages(
    replicas: Sequence[Replica], healthy: Problem, step_ms: _Model
) -> Iterator[Suspect]:
    """What most ranks share, such as longer sequences, is nobody's fault in particular."""
    places = range(healthy.ranks)
    usual = list(map(healthy.rank_ms, places))
    factors = [
        [ms / usual_ms if usual_ms else 1.0 for ms, usual_ms in zip(own, usual, strict=True)]
        for own in _own_work_ms(replicas)
    ]
    common = max(1.0, median_low(factor for own in factors for factor in own))
    shared = _scaled(healthy, [common for _ in places])
    if common > _COMPUTE_NOISE:
        evidence = f"most stages compute {common - 1:.0%} longer than when healthy"
        yield Suspect(FindingKind.COMPUTE, (), (), step_ms(shared) - step_ms(healthy), evidence)

    def suspect(place: int, group: list[tuple[Replica, float]]) -> Suspect:
        replica, factor = max(group, key=lambda member: member[1])
        slowed = _scaled(healthy, [factor if each == place else common for each in places])
        waits = replica.wait_ms
        evidence = (
            f"a microbatch takes {factor * usual[place]:.1f} ms of compute against "
            f"{usual[place]:.1f} ms when healthy; it waits {waits[place]:.0f} ms a step, "
            f"and the other stages {median_low(waits[:place] + waits[place + 1 :]):.0f} ms"
        )
        ranks, cost = (
            tuple(each.ranks[place] for each, _ in group),
            step_ms(slowed) - step_ms(shared),
        )
        return Suspect(
            FindingKind.COMPUTE, (place,), ranks, cost, evidence, inseparable=len(group) > 1
        )

    for place in places:
        column = [(replica, own[place]) for replica, own in zip(replicas, factors, strict=True)]
        slow = [member for member in column if member[1] > common * _COMPUTE_NOISE]
        if slow and any(place in replica.synchronized for replica, _ in slow):
            # Where a wait for a slow peer was not timed, a rank looks as slow as that peer.
            worst = max(factor for _, factor in slow)
            yield suspect(place, [member for member in column if member[1] > (common + worst) / 2])
        else:
            yield from (suspect(place, [member]) for member in slow)


def _own_work_ms(replicas: Sequence[Replica]) -> list[list[float]]:
    """Each rank's time for a microbatch, less what it has waited for late peers in its passes.

    The rank that stalls least among a stage's peers shows what their collectives themselves take.
    """
    times_ms = [list(map(each.measured.rank_ms, range(len(each.ranks)))) for each in replicas]
    if not all(replica.stall_ms for replica in replicas):
        return times_ms
    for place, stalls_ms in enumerate(zip(*(each.stall_ms for each in replicas), strict=True)):
        least_ms = min(stalls_ms)
        for own, stall_ms in zip(times_ms, stalls_ms, strict=True):
            own[place] -= stall_ms - least_ms
    return times_ms


def _scaled(problem: Problem, factors: Sequence[float]) -> Problem:
    def scale(times: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(ms * factors[rank] for ms, rank in zip(times, problem.placement, strict=True))

    return replace(
        problem,
        forward_ms=scale(problem.forward_ms),
        backward_ms=scale(problem.backward_ms),
        weight_ms=scale(problem.weight_ms),
    )
