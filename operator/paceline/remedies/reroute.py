"""ReorderRing and Multipath: a data-parallel job's collectives take another route.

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
from paceline.detect.probes import paying_links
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
from paceline.telemetry.probes import ProbeResult

NOT_DATA_PARALLEL = "the job reports no DDP or FSDP2 model outside a pipeline"
_LEAST_RING_NODES = 4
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
    def _option(self, finding: Finding, probe: ProbeResult) -> _Option | Declined: ...

    def unavailable(self, context: Context) -> str | None:
        route = context.steps[-1].collectives if context.steps else None
        return route.obstacle or None if route else NOT_DATA_PARALLEL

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
        if not route.probe:
            return Declined("the ranks have yet to probe their links")
        if not finding.extent:
            return Declined("the ranks' probes have not found the cause")
        if isinstance(option := self._option(finding, route.probe), Declined):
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
        multipath, links = _planned(remediation.spec.proposal)
        return Effects(instructions={"multipath": True} if multipath else {"avoided_links": links})

    def observe(self, remediation: Remediation, context: Context) -> Observation:
        proposal, steps = remediation.spec.proposal, context.steps
        _, links = _planned(proposal)
        if not any(map(proposal.answers, context.findings)):
            return Observation(Cause.GONE)
        if not steps:
            return Observation(Cause.UNKNOWN)
        if why := steps[-1].collectives and steps[-1].collectives.obstacle:
            return Observation(obstacle=Reason("Unfit", why))
        seen = switch_of(remediation, steps[-1])
        probe = steps[-1].collectives and steps[-1].collectives.probe
        slow = paying_links(probe, proposal.findings[0]) if probe and links else ()
        if any(link.ranks not in links for link in slow):
            return replace(seen, cause=Cause.CHANGED)
        trial = trial_of(remediation, context)
        if not (trial and proposal.degraded_step_ms):
            return seen
        result = Result(step_ms=round(trial.step_ms), without_remedy_ms=proposal.degraded_step_ms)
        return replace(seen, result=result)


class ReorderRing(_Reroute):
    instructions = ("avoided_links",)

    def _option(self, finding: Finding, probe: ProbeResult) -> _Option | Declined:
        if finding.extent in _NO_ORDER:
            return Declined(f"no order helps, since {_NO_ORDER[finding.extent]}")
        if not (links := paying_links(probe, finding)):
            return Declined("the last probe has found no link slow")
        if any(link.ring_nodes < _LEAST_RING_NODES for link in links):
            return Declined(
                "no order helps, since in a ring of three nodes or two all are neighbours"
            )
        avoided = tuple(AvoidedLink(rank=link.ranks[0], peer=link.ranks[1]) for link in links)
        return _Option(
            f"reorder the ring to avoid {finding.place}", RoutePlan(avoided_links=avoided), 0
        )


class Multipath(_Reroute):
    instructions = ("multipath",)

    def _option(self, finding: Finding, probe: ProbeResult) -> _Option | Declined:
        """None of its time is taken to overlap compute, so it promises too little if anything."""
        if not probe.multipath_ms:
            return Declined("the ranks could not measure what it would carry")
        summary = "spray the collectives over many connections, and over all interfaces"
        return _Option(summary, RoutePlan(multipath=True), probe.multipath_ms)


def _planned(proposal: Proposal) -> tuple[bool, tuple[tuple[int, int], ...]]:
    assert proposal.route, "every proposal of these remedies has a plan"
    return proposal.route.multipath, tuple((e.rank, e.peer) for e in proposal.route.avoided_links)
