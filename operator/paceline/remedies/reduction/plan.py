"""Chooses where a job's gradients would best be summed, or says why the ring should stay.

No reason holds a measured figure, or the job's status would be rewritten at every step.
"""

from collections.abc import Iterator
from typing import NamedTuple

from paceline.api.reduction import AggregatorShare, ReductionPlan
from paceline.remedies.base import Declined, Placement
from paceline.remedies.reduction.cost import (
    Capacity,
    Forecast,
    Limit,
    Ring,
    with_aggregators,
    with_collnet,
)
from paceline.wire.directive import MAX_SEATS, MAX_SHARE

_LEAST_EXPOSED, _MOST_LATENCY, _CLEARLY_FASTER = 0.1, 0.5, 0.9
_COMPUTE_BOUND = "the job is bound by compute: too little of a step is spent waiting for all-reduce"


class Option(NamedTuple):
    plan: ReductionPlan
    forecast: Forecast


def best_option(ring: Ring, placement: Placement, least_gain: float) -> Option | Declined:
    if ring.record.exposed_ms < _LEAST_EXPOSED * ring.step_ms:
        return Declined(_COMPUTE_BOUND)
    best = min(_options(ring, placement), key=lambda option: option.forecast.step_ms, default=None)
    if best is None:
        return Declined(_why_none(ring, placement))
    gains = best.forecast.step_ms <= (1 - least_gain) * ring.step_ms
    if not gains and (reason := _why_slow(ring, best)):
        return Declined(reason)
    if ring.latency_share > _MOST_LATENCY:
        return Declined(
            "its all-reduce is bound by latency, not bandwidth; larger buckets may help"
        )
    if gains:
        return best
    if best.forecast.exposed_ms < _CLEARLY_FASTER * ring.record.exposed_ms:
        return Declined(_COMPUTE_BOUND)
    return Declined(f"summing in the network would not gain {least_gain:.0%} of a step")


def usable_aggregators(placement: Placement) -> dict[AggregatorShare, Capacity]:
    """Each with an equal part of what it has, beside the other jobs that use it."""
    states, usable = {state.name: state for state in placement.fabric.status.aggregators}, {}
    for spec in placement.fabric.spec.aggregators:
        if (state := states.get(spec.name)) and state.address:
            jobs = len({*state.jobs, placement.job})
            share = AggregatorShare(name=spec.name, address=state.address, port=spec.port, share=0)
            beside = state.node if state.node in placement.nodes else None
            usable[share] = Capacity(spec.link_mbps / jobs, spec.sum_mbps / jobs, beside)
    return usable


def _options(ring: Ring, placement: Placement) -> Iterator[Option]:
    plan = ReductionPlan(
        mode="collnet", nodes=ring.record.nodes, link_mbps=float(f"{ring.link_mbps:.3g}")
    )
    if placement.fabric.spec.collnet and ring.record.has_collnet:
        yield Option(plan, with_collnet(ring))
    everywhere = usable_aggregators(placement) if _suits_aggregators(ring) else {}
    elsewhere = {share: capacity for share, capacity in everywhere.items() if not capacity.beside}
    for chosen in filter(None, (elsewhere, everywhere)):
        most = max(capacity.mbps for capacity in chosen.values())
        shares = tuple(
            share.replace(share=max(1, round(MAX_SHARE * capacity.mbps / most)))
            for share, capacity in chosen.items()
        )
        forecast = with_aggregators(ring, list(chosen.values()))
        yield Option(plan.replace(mode="aggregator", aggregators=shares), forecast)


def _suits_aggregators(ring: Ring) -> bool:
    return ring.record.is_ddp and ring.record.nodes <= MAX_SEATS


def _why_none(ring: Ring, placement: Placement) -> str:
    fabric = placement.fabric
    if not fabric.spec.aggregators:
        return "CollNet takes NCCL 2.24 or later, and is not tried again where its proof has failed"
    if not ring.record.is_ddp:
        return "aggregators take only one DDP model over all ranks, with no communication hook"
    if ring.record.nodes > MAX_SEATS:
        return f"aggregators take at most {MAX_SEATS} nodes"
    problem = next((f": {s.problem}" for s in fabric.status.aggregators if s.problem), "")
    return f"no aggregator of Fabric {fabric.metadata.name} can be used{problem}"


def _why_slow(ring: Ring, best: Option) -> str | None:
    if best.forecast.limit is Limit.SUMMING:
        return (
            "the fabric is fast: the ring moves gradients faster than the aggregators can sum them"
        )
    if best.forecast.limit is Limit.AGGREGATOR_LINKS:
        return (
            "the aggregators' links would have to carry every node's gradients, and are too slow "
            "to beat the ring; it takes more aggregators, or faster links"
        )
    if best.plan.mode == "aggregator" and ring.growth > 1:
        return "32-bit fixed point is larger than these gradients; adapt_reduction() takes bits=16"
    return None
