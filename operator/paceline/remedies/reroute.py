"""ReorderRing and Multipath: the collectives of a job's process groups take another route.

A working route looks like recovery. So the ranks' probes say whether the cause lasts, never the
step time.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from paceline.api.diagnosis import Extent, Finding, FindingKind
from paceline.api.remediation import AvoidedLink, Proposal, Remediation, Result, RoutePlan
from paceline.api.remediation import RemediationPhase as Phase
from paceline.detect.places import paying_links
from paceline.remedies.base import (
    Cause,
    Context,
    Declined,
    Effects,
    Observation,
    Reason,
    Remedy,
    Ticket,
    switch_of,
    trial_of,
)
from paceline.remedies.groups import choose_groups, why_unmovable
from paceline.telemetry.collectives import CollectivesStep
from paceline.telemetry.probes import ProbeResult, SlowLink
from paceline.wire.records import KEEPS_BITS

NOT_DATA_PARALLEL = "the job reports no process group that spans nodes"
_ONLY_TRANSFERS = "the slow link carries sends and receives, and no collective"
_LEAST_RING_NODES, _LEAST_NODES_WITH_TREES = 4, 5
_NO_ORDER = {
    Extent.NODE: "every order keeps two of the slow node's links",
    Extent.PATHS: "no pair of nodes is slow, but some of the paths between any two",
    Extent.FABRIC: "all links are equally slow",
}


class _Option(NamedTuple):
    summary: str
    plan: RoutePlan
    added_ms: float
    """To the step that the job would have with no fault."""


class _Reroute(Remedy):
    @abstractmethod
    def _option(
        self, finding: Finding, probe: ProbeResult, groups: tuple[str, ...]
    ) -> _Option | Declined:
        """What it would do with these groups, or with all if none is named."""

    def unavailable(self, context: Context) -> str | None:
        route = context.steps[-1].collectives if context.steps else None
        return _obstacle(route, groups=()) if route else NOT_DATA_PARALLEL

    def propose(
        self, context: Context, history: Sequence[Remediation]
    ) -> Proposal | Declined | None:
        latest, baseline, pace = context.steps[-1], context.job.status.baseline, context.pace
        slow = (
            f
            for f in context.unanswered
            if f.kind is FindingKind.NETWORK and not (f.path or f.stages)
        )
        finding, route = next(slow, None), latest.collectives
        if not (finding and route and baseline and pace) or any(not r.phase.ended for r in history):
            return None
        tried = (r for r in history if context.still_finds(r.spec.proposal))
        if failed := next((r for r in tried if r.ruled_out or r.phase is Phase.FAILED), None):
            return Declined(f"{failed.metadata.name} ended as {failed.phase} on this fault")
        if route.is_rerouted:  # that route is on trial, or about to be withdrawn
            return None
        if latest.reduction_mode != "ring":
            return Declined("the gradients are summed in the network")
        is_probed = finding.extent or route.probed >= int(finding.since.timestamp())
        if not (route.probe and is_probed):
            return Declined("the ranks have yet to probe their links")
        if not finding.extent:
            return Declined("the ranks' probes have not found the cause")
        links = paying_links(route.probe, finding)
        if links and not _in_collectives(links):
            return Declined(_ONLY_TRANSFERS)
        if isinstance(groups := choose_groups(context, finding, route.probe), Declined):
            return groups
        if isinstance(option := self._option(finding, route.probe, groups), Declined):
            return option
        predicted_ms = (
            max(baseline.step_ms, pace.step_ms - (finding.cost_ms or 0)) + option.added_ms
        )
        if predicted_ms > (1 - context.least_gain) * pace.step_ms:
            return Declined(
                f"it would not beat the job's own transport by {context.policy.least_gain}"
            )
        if finding.extent is Extent.FABRIC:
            # Once rerouted, only probes show the fault, and a healthy fabric's links are alike too.
            return Declined("all links are equally slow, so nothing would show when that has ended")
        return Proposal(
            summary=option.summary,
            findings=(finding,),
            degraded_step_ms=round(pace.step_ms),
            predicted_step_ms=round(predicted_ms),
            route=option.plan,
        )

    def effects(self, remediation: Remediation, ticket: Ticket) -> Effects:
        plan = _planned(remediation.spec.proposal)
        fields = {"multipath": plan.multipath, "avoided_links": _pairs(plan), "groups": plan.groups}
        return Effects(instructions={name: value for name, value in fields.items() if value})

    def observe(self, remediation: Remediation, context: Context) -> Observation:
        proposal, steps = remediation.spec.proposal, context.steps
        plan = _planned(proposal)
        if not any(map(proposal.answers, context.findings)):
            return Observation(Cause.GONE)
        if not steps:
            return Observation(Cause.UNKNOWN)
        route = steps[-1].collectives
        if route and (why := _obstacle(route, plan.groups)):
            return Observation(obstacle=Reason("Unfit", why))
        seen = switch_of(remediation, steps[-1])
        if route and route.probe and plan.avoided_links:
            slow = _in_collectives(paying_links(route.probe, proposal.findings[0]))
            if any(link.ranks not in _pairs(plan) for link in slow):
                return replace(seen, cause=Cause.CHANGED)
        trial = trial_of(remediation, context)
        if not (trial and proposal.degraded_step_ms):
            return seen
        result = Result(step_ms=round(trial.step_ms), without_remedy_ms=proposal.degraded_step_ms)
        return replace(seen, result=result)


class ReorderRing(_Reroute):
    instructions = ("avoided_links",)

    def _option(
        self, finding: Finding, probe: ProbeResult, groups: tuple[str, ...]
    ) -> _Option | Declined:
        if finding.extent in _NO_ORDER:
            return Declined(f"no order helps, since {_NO_ORDER[finding.extent]}")
        if not (links := _in_collectives(paying_links(probe, finding))):
            return Declined("the last probe has found no link slow")
        to_move = [link for link in _in_collectives(probe.slow_links) if link.group in groups]
        for link in to_move or links:
            if why := _why_always_joined(link):
                return Declined(f"no order helps, since {why}")
        pairs = dict.fromkeys(link.ranks for link in links)
        avoided = tuple(AvoidedLink(rank=rank, peer=peer) for rank, peer in pairs)
        summary = f"reorder the ring{_of(groups)} to avoid {finding.place}"
        return _Option(summary, RoutePlan(avoided_links=avoided, groups=groups), 0)


class Multipath(_Reroute):
    instructions = ("multipath",)

    def _option(
        self, finding: Finding, probe: ProbeResult, groups: tuple[str, ...]
    ) -> _Option | Declined:
        """None of its time is taken to overlap compute, so it promises too little if anything."""
        if not probe.multipath_ms:
            return Declined("the ranks could not measure what it would carry")
        summary = f"spray the collectives{_of(groups)} over many connections and all interfaces"
        return _Option(summary, RoutePlan(multipath=True, groups=groups), probe.multipath_ms)


def _obstacle(route: CollectivesStep, groups: Sequence[str]) -> str | None:
    """Why the job, or one of these groups, can take no other route."""
    if route.obstacle:
        return route.obstacle
    if route.keeps_bits:
        return KEEPS_BITS
    return next((why_unmovable(name, why) for name, why in route.unmovable if name in groups), None)


def _why_always_joined(link: SlowLink) -> str | None:
    """Why no order of the link's group would keep two of its nodes apart, if none would."""
    if link.ring_nodes < _LEAST_RING_NODES:
        return "in a ring of three nodes or two all are neighbours"
    if link.has_trees and link.ring_nodes < _LEAST_NODES_WITH_TREES:
        return "NCCL's ring and trees join every pair of four nodes"
    return None


def _in_collectives(links: Sequence[SlowLink]) -> list[SlowLink]:
    return [link for link in links if link.use != "transfers"]


def _of(groups: Sequence[str]) -> str:
    if len(groups) > 1:
        return f" of {len(groups)} process groups"
    return f" of process group {groups[0]}" if groups else ""


def _planned(proposal: Proposal) -> RoutePlan:
    assert proposal.route, "every proposal of these remedies has a plan"
    return proposal.route


def _pairs(plan: RoutePlan) -> tuple[tuple[int, int], ...]:
    return tuple((link.rank, link.peer) for link in plan.avoided_links)
