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
from paceline.remedies.base import CAUSE_GONE, Context, Declined, Placement, Remedy, Transition

# Long enough for the probes to have seen the paths under their new load.
_VERIFICATION = timedelta(seconds=4)


def immovable(placement: Placement) -> str | None:
    if placement.rdma and placement.fabric.spec.driver is Driver.LINUX:
        return (
            "the job uses RDMA, and host routes do not move established RoCE connections; "
            "that takes the frr or webhook driver"
        )
    return None


class ReweightPaths(Remedy):
    removes_cause = preempts = True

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

    def blind(self, context: Context) -> bool:
        return False

    def offer(self, context: Context, history: Sequence[Remediation]) -> Proposal | Declined | None:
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
                fabric = placement.fabric.metadata.name
                return Proposal(summary=_action(issue), findings=(issue.finding,), fabric=fabric)
            else:
                declined = declined or Declined(issue.held)
        return declined

    def review(self, remediation: Remediation, context: Context) -> Transition | None:
        placement, cause = context.placement, remediation.spec.proposal.findings[0].identity
        issues = placement.issues if placement else ()
        issue = next((c for c in issues if c.finding.identity == cause), None)
        if not placement or not issue:
            return CAUSE_GONE
        phase, fabric = remediation.phase, placement.fabric
        if phase is Phase.PROPOSED:
            return None
        if issue.held:
            return _held(issue, phase, placement)
        if phase is Phase.APPLYING and issue.answered_by(fabric.status.applied):
            message = f"The {fabric.spec.driver} driver has read the plan back, with no restart."
            return Transition(Phase.VERIFYING, "Observed", message)
        if phase is Phase.VERIFYING and remediation.time_in_phase(context.now) >= _VERIFICATION:
            return _verdict(issue, fabric.status)
        return None


def _action(issue: PathIssue) -> str:
    place = issue.finding.place
    if not isinstance(issue, PathFault):
        return f"part the large flows on {place}"
    if issue.weight:
        return f"cut {place} to {issue.weight}% of its share"
    return f"drain {place}"


def _held(issue: PathIssue, phase: Phase, placement: Placement) -> Transition | None:
    status = placement.fabric.status
    if isinstance(issue, Collision) and issue.futile:
        return Transition(Phase.REVERTED, "NoGain", f"No gain: {_traffic(issue)}.")
    if phase is Phase.APPLYING and status.retry_at:
        return Transition(
            Phase.FAILED, "NeverObserved", "It was never seen in force, and is rolled back."
        )
    if phase is Phase.APPLYING and issue.waits_for:
        if placement.job in issue.waits_for:
            return None  # the Fabric has yet to see this job's own consent
        return Transition(phase, "Waiting", "Waiting until every job that it would move agrees.")
    return Transition(Phase.WITHDRAWN, "Held", f"Withdrawn, since {issue.held}.")


def _verdict(issue: PathIssue, status: FabricStatus) -> Transition | None:
    if isinstance(issue, Collision):
        parted = issue.parted_mbps is not None
        return (
            Transition(Phase.ACTIVE, "Verified", f"It helps: {_traffic(issue)}.")
            if parted
            else None
        )
    if isinstance(issue, PathFault) and issue.clear_since:
        message = "The path recovered during verification, so the gain cannot be told."
        return Transition(Phase.INCONCLUSIVE, "CauseChanged", message)
    if (health := status.condition("PathsHealthy")) and health.reason in (
        "EveryPathBad",
        "NoProbes",
    ):
        return None
    message = f"It helps: probes still find {issue.path} worse than the paths now in use."
    return Transition(Phase.ACTIVE, "Verified", message)


def _traffic(collision: Collision) -> str:
    return f"the nodes send {collision.parted_mbps} Mbit/s, against {collision.traffic_mbps} before"
