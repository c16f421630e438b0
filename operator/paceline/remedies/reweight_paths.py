"""ReweightPaths, as one job sees it.

The Fabric makes the plan, from the agents' measurements alone. A job's Remediation is its consent
to that plan, and its record of what came of it.
"""

from collections.abc import Sequence
from datetime import timedelta

from paceline.api.fabric import Driver
from paceline.api.paths import Collision, FabricStatus, PathFault, PathIssue
from paceline.api.remediation import Proposal, Remediation
from paceline.api.remediation import RemediationPhase as Phase
from paceline.api.units import span
from paceline.remedies.base import (
    Cause,
    Context,
    Deadline,
    Declined,
    Observation,
    Placement,
    Reason,
    Remedy,
)

# Long enough for the probes to have seen the paths under their new load.
_VERIFICATION = timedelta(seconds=4)
_ROLLED_BACK = Reason("NeverObserved", "It was never seen in force, and is rolled back.")
_WAITING = Reason("Waiting", "Waiting until every job that it would move agrees.")


def immovable(placement: Placement) -> str | None:
    if placement.rdma and placement.fabric.spec.driver is Driver.LINUX:
        return (
            "the job uses RDMA, and host routes do not move established RoCE connections; "
            "that takes the frr or webhook driver"
        )
    return None


class ReweightPaths(Remedy):
    removes_cause = shared = True

    def request(self, proposal: Proposal) -> str:
        return "Asked the Fabric to move the traffic."

    def unavailable(self, context: Context) -> str | None:
        if not (placement := context.placement):
            return "no Fabric names two of the job's nodes"
        fabric, ready = placement.fabric, placement.fabric.status.condition("Ready")
        if not fabric.spec.paths:
            return f"Fabric {fabric.metadata.name} has no paths"
        if ready and ready.status != "True":
            return f"Fabric {fabric.metadata.name} is not ready ({ready.reason})"
        return immovable(placement)

    def propose(
        self, context: Context, history: Sequence[Remediation]
    ) -> Proposal | Declined | None:
        placement = context.placement
        assert placement, "it is unavailable to any other job"
        taken = {r.spec.proposal.findings[0].identity for r in history if not r.phase.ended}
        barred = {r.spec.proposal.findings[0].identity: r for r in history if r.ruled_out}
        declined = None
        for issue in placement.issues:
            recovering = isinstance(issue, PathFault) and issue.clear_since
            if recovering or issue.finding.identity in taken:
                continue
            if past := barred.get(issue.finding.identity):
                declined = Declined(f"{past.metadata.name} ended as {past.phase} on this fault")
            elif not issue.held or placement.job in issue.waits_for:
                return Proposal(
                    summary=_action(issue),
                    findings=(issue.finding,),
                    degraded_step_ms=round(context.pace.step_ms) if context.pace else None,
                    fabric=placement.fabric.metadata.name,
                )
            else:
                declined = declined or Declined(issue.held)
        return declined

    def observe(self, remediation: Remediation, context: Context) -> Observation:
        placement, cause = context.placement, remediation.spec.proposal.findings[0].identity
        issues = placement.issues if placement else ()
        issue = next((c for c in issues if c.finding.identity == cause), None)
        if not placement or not issue:
            return Observation(Cause.GONE)
        phase, fabric = remediation.phase, placement.fabric
        if issue.held and phase.in_force:
            return _held(issue, issue.held, phase, placement, context)
        if phase is Phase.APPLYING and issue.answered_by(fabric.status.applied):
            detail = f"The {fabric.spec.driver} driver has read the plan back, with no restart."
            return Observation(applied=True, detail=detail)
        settled = (
            phase is Phase.VERIFYING and remediation.time_in_phase(context.now) >= _VERIFICATION
        )
        return _probed(issue, fabric.status) if settled else Observation()


def _action(issue: PathIssue) -> str:
    place = issue.finding.place
    if not isinstance(issue, PathFault):
        return f"part the large flows on {place}"
    if issue.weight:
        return f"cut {place} to {issue.weight}% of its share"
    return f"drain {place}"


def _held(
    issue: PathIssue, why: str, phase: Phase, placement: Placement, context: Context
) -> Observation:
    if isinstance(issue, Collision) and issue.futile:
        return Observation(helps=False, detail=_traffic(issue))
    if phase is Phase.APPLYING and placement.fabric.status.retry_at:
        return Observation(failure=_ROLLED_BACK)
    if phase is Phase.APPLYING and issue.waits_for:
        # Until the Fabric has seen this job's own consent, it is not the others that hold it.
        waiting = None if placement.job in issue.waits_for else _WAITING
        return Observation(
            waiting=waiting, deadline=Deadline(span(context.policy.approval_timeout))
        )
    return Observation(obstacle=Reason("Held", why))


def _probed(issue: PathIssue, status: FabricStatus) -> Observation:
    if isinstance(issue, Collision):
        return Observation(helps=issue.parted_mbps is not None or None, detail=_traffic(issue))
    if isinstance(issue, PathFault) and issue.clear_since:
        return Observation(Cause.CHANGED)
    health = status.condition("PathsHealthy")
    if health and health.reason in ("EveryPathBad", "NoProbes"):
        return Observation(Cause.UNKNOWN)
    detail = f"probes still find {issue.path} worse than the paths now in use"
    return Observation(helps=True, detail=detail)


def _traffic(collision: Collision) -> str:
    return f"the nodes send {collision.parted_mbps} Mbit/s, against {collision.traffic_mbps} before"
