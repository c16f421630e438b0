"""InNetworkReduction: sum gradients in the network, so that each link carries them once.

A fabric may be slow from the first step, so it needs no finding. It is verified, and later
withdrawn, by the few steps that the ranks still run on the ring.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import groupby, takewhile
from statistics import mean, median
from typing import NamedTuple

from paceline.api.diagnosis import FindingKind
from paceline.api.policy import RemedyName
from paceline.api.reduction import ReductionPlan
from paceline.api.remediation import Proposal, Remediation, Result
from paceline.api.remediation import RemediationPhase as Phase
from paceline.remedies.base import (
    VERIFICATION_STEPS,
    Cause,
    Context,
    Declined,
    Effects,
    Observation,
    Placement,
    Reason,
    Remedy,
    Ticket,
    switch_of,
)
from paceline.remedies.reduction.cost import Ring
from paceline.remedies.reduction.plan import best_option, usable_aggregators
from paceline.telemetry.sources.steps import typical_step_ms
from paceline.telemetry.steps import Step
from paceline.wire.directive import Endpoint, Reduction
from paceline.wire.records import KEEPS_BITS, ReductionRecord

_LEAST_RANKS = 3
_LEAST_STEPS_COMPARED = 3
_SAME_RATE = 1.3
_FIRST_PAUSE, _MOST_DOUBLINGS, _REMEMBERED = timedelta(seconds=30), 7, timedelta(hours=6)


class _Trial(NamedTuple):
    result: Result
    link_mbps: float


class InNetworkReduction(Remedy):
    instructions = ("reduction",)

    def unavailable(self, context: Context) -> str | None:
        step = context.steps[-1] if context.steps else None
        if step and (obstacle := _obstacle(step)):
            return obstacle
        if not step or not step.is_reducible:
            return "the job is not one DDP model over all ranks, and cannot try CollNet"
        if step.ranks < _LEAST_RANKS:
            return "it takes three ranks or more, since a ring of two already sends gradients once"
        # Ranks time their buckets only in the few steps after a probe.
        timed = next((s.reduction for s in reversed(context.steps) if s.reduction), None)
        if timed and timed.nodes == 1:
            return "all of the job's ranks are on one node"
        if timed and timed.is_ddp and not timed.fits_fixed_point:
            return "only dense gradients of float32, float16 or bfloat16 can be summed"
        return why_not_offered(context.placement)

    def propose(
        self, context: Context, history: Sequence[Remediation]
    ) -> Proposal | Declined | None:
        assert context.placement, "it is unavailable to any other job"
        latest = context.steps[-max(context.persistence, VERIFICATION_STEPS) :]
        if any(not r.phase.ended for r in history) or any(
            s.reduction_mode != "ring" for s in latest
        ):
            return None
        if not (recent := _timed_lately(context)):  # what was last said of it stands
            said = context.job.status.availability(RemedyName.IN_NETWORK_REDUCTION)
            return Declined(said.reason) if said and said.available and said.reason else None
        rings = _rings(recent, context)
        ring = _typical(rings)
        if isinstance(option := best_option(ring, context.placement, context.least_gain), Declined):
            return option
        if held := _held_against(option.plan, history, context):
            return held
        if not all(_alike(each.link_mbps, ring.link_mbps) for each in rings):
            return None  # the links are still changing
        return Proposal(
            summary=_action(option.plan, ring),
            findings=tuple(
                f for f in context.findings if f.kind is FindingKind.NETWORK and not f.path
            ),
            degraded_step_ms=round(ring.step_ms),
            predicted_step_ms=round(option.forecast.step_ms),
            fabric=context.placement.fabric.metadata.name,
            reduction=option.plan,
        )

    def effects(self, remediation: Remediation, ticket: Ticket) -> Effects:
        plan = _plan(remediation)
        reduction = Reduction(
            mode=plan.mode,
            aggregators=tuple(Endpoint(a.address, a.port, a.share) for a in plan.aggregators),
            ticket=ticket(plan.nodes) if plan.aggregators else "",
        )
        return Effects(instructions={"reduction": reduction})

    def observe(self, remediation: Remediation, context: Context) -> Observation:
        if not context.steps:
            return Observation(Cause.UNKNOWN)
        phase, plan, latest = remediation.phase, _plan(remediation), context.steps[-1]
        if latest.reduction and latest.reduction.lost and phase.in_force:
            why = latest.reduction.why_lost or "an aggregator was lost"
            word = "NoCollNet" if plan.mode == "collnet" else "AggregatorLost"
            return Observation(failure=Reason(word, f"The job is back on the ring: {why}."))
        if obstacle := _obstacle(latest):
            return Observation(obstacle=Reason("Unfit", obstacle))
        if not latest.is_reducible or not _still_offered(plan, context.placement):
            return Observation(obstacle=Reason("NotOffered", "it is no longer offered"))
        if phase is Phase.PROPOSED:
            rings = _rings(_timed_lately(context)[-context.persistence :], context)
            same = not rings or any(_alike(ring.link_mbps, plan.link_mbps) for ring in rings)
            return Observation(Cause.SAME if same else Cause.CHANGED)

        seen = switch_of(remediation, latest)
        if not (trial := _latest_trial(remediation, context)):
            return seen
        if not _alike(trial.link_mbps, plan.link_mbps):
            if phase is Phase.VERIFYING:
                return replace(seen, cause=Cause.CHANGED)
            if not trial.result.gains(context.least_gain / 2):
                ring_ms, own_ms = trial.result.without_remedy_ms, trial.result.step_ms
                detail = f"a trial of the ring is as fast: {ring_ms} ms a step, against {own_ms} ms"
                return Observation(Cause.GONE, detail=detail)
        return replace(seen, result=trial.result)


def why_not_offered(placement: Placement | None) -> str | None:
    if not placement:
        return "no Fabric names two of the job's nodes"
    if not (placement.fabric.spec.aggregators or placement.fabric.spec.collnet):
        return f"Fabric {placement.fabric.metadata.name} has no aggregators, and no CollNet"
    return None


def _obstacle(step: Step) -> str:
    if not (route := step.collectives):
        return ""
    return KEEPS_BITS if route.keeps_bits and not route.obstacle else route.obstacle


def _timed_lately(context: Context) -> list[Step]:
    """The last few whose buckets were timed on the job's own ring, unless its pace has moved on."""
    timed = [step for step in context.steps if step.reduction and step.reduction_mode == "ring"]
    timed = timed[-max(context.persistence, VERIFICATION_STEPS) :]
    latest, wanted = context.steps[-1], min(VERIFICATION_STEPS, len(context.steps))
    if len(timed) < wanted or (latest.collectives and latest.collectives.is_rerouted):
        return []
    pace_ms = context.pace.step_ms if context.pace else latest.duration_ms
    return timed if timed[-1] is latest or _alike(typical_step_ms(timed), pace_ms) else []


def _latest_trial(remediation: Remediation, context: Context) -> _Trial | None:
    """The last steps on the ring that are over, against the steps just before them."""
    name = remediation.metadata.name
    timed = (step for step in reversed(context.steps) if step.reduction)
    in_force = takewhile(lambda step: step.runs_wholly(name), timed)
    runs = [list(run) for _, run in groupby(in_force, key=lambda step: _record(step).trial)]
    for index, run in enumerate(runs[1:-1], 1):
        before = [step for step in runs[index + 1] if not _record(step).redone]
        if _record(run[0]).trial and len(before) >= _LEAST_STEPS_COMPARED:
            result = Result(
                step_ms=round(median(step.duration_ms for step in before[:VERIFICATION_STEPS])),
                without_remedy_ms=round(mean(step.duration_ms for step in run)),
            )
            return _Trial(result, max(ring.link_mbps for ring in _rings(run, context)))
    return None


def _held_against(
    plan: ReductionPlan, history: Sequence[Remediation], context: Context
) -> Declined | None:
    failures = []
    for past in history:
        if not past.status or past.time_in_phase(context.now) > _REMEMBERED:
            continue
        tried = _plan(past)
        same = tried.aggregators == plan.aggregators and _alike(tried.link_mbps, plan.link_mbps)
        if past.reason == "NoGain" and same:
            return Declined(f"{past.metadata.name} gained nothing on links of this rate")
        if past.ruled_out and same:
            return Declined(f"{past.metadata.name} was turned down on links of this rate")
        failures += [past] * (past.phase is Phase.FAILED)
    if failures:
        last = min(failures, key=lambda past: past.time_in_phase(context.now))
        pause = _FIRST_PAUSE * 2 ** min(len(failures) - 1, _MOST_DOUBLINGS)
        if last.time_in_phase(context.now) < pause:
            return Declined(
                f"{last.metadata.name} failed, so the next try waits {pause.total_seconds():.0f} s"
            )
    return None


def _still_offered(plan: ReductionPlan, placement: Placement | None) -> bool:
    if not placement:
        return False
    if plan.mode == "collnet":
        return placement.fabric.spec.collnet
    usable = usable_aggregators(placement)
    return all(share.replace(share=0) in usable for share in plan.aggregators)


def _action(plan: ReductionPlan, ring: Ring) -> str:
    names = ", ".join(share.name for share in plan.aggregators)
    where = f"in {names}, as {ring.record.bits}-bit fixed point" if names else "with CollNet"
    return f"sum gradients {where}, since the ring is held to {plan.link_mbps:g} Mbit/s"


def _rings(steps: Sequence[Step], context: Context) -> list[Ring]:
    """Anything else that runs can only lengthen a probe, so the shortest is the latency."""
    probes = (step.reduction.latency_ms for step in context.steps if step.reduction)
    latency_ms = min(filter(None, probes), default=0.0)
    return [Ring.of(step, latency_ms) for step in steps]


def _typical(rings: Sequence[Ring]) -> Ring:
    return sorted(rings, key=lambda ring: ring.busy_ms)[len(rings) // 2]


def _alike(a: float, b: float) -> bool:
    return max(a, b) <= _SAME_RATE * min(a, b)


def _record(step: Step) -> ReductionRecord:
    assert step.reduction, "every step under a reduction is timed"
    return step.reduction


def _plan(remediation: Remediation) -> ReductionPlan:
    assert remediation.spec.proposal.reduction, "every InNetworkReduction proposal has a plan"
    return remediation.spec.proposal.reduction
