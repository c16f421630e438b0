"""ReweightPaths, as one job sees it.

The Fabric makes the plan, from the agents' measurements alone. A job's Remediation is its consent
to that plan, and its record of what came of it.
"""

from collections.abc import Sequence
from datetime import timedelta

from paceline.api.fabric import Driver
from paceline.api.paths import Collision, Concern, FabricStatus, PathFault
from paceline.api.remediation import Proposal, Remediation
from paceline.api.remediation import RemediationPhase as Phase
from paceline.remedies.base import CAUSE_GONE, Declined, Move, Placement, Remedy, Situation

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

    def unavailable(self, situation: Situation) -> str | None:
        if not (placement := situation.placement):
            return "no Fabric names two of the job's nodes"
        fabric, ready = placement.fabric, placement.fabric.status.condition("Ready")
        if not fabric.spec.paths:
            return f"Fabric {fabric.metadata.name} has no paths"
        if ready and ready.status != "True":
            return f"Fabric {fabric.metadata.name} is not ready ({ready.reason})"
        return immovable(placement)

    def blind(self, situation: Situation) -> bool:
        return False

    def offer(
        self, situation: Situation, history: Sequence[Remediation]
    ) -> Proposal | Declined | None:
        placement = situation.placement
        assert placement, "it is unavailable to any other job"
        taken = {r.spec.proposal.findings[0].identity for r in history if not r.phase.ended}
        barred = {r.spec.proposal.findings[0].identity: r for r in history if r.ruled_out}
        declined = None
        for concern in placement.concerns:
            recovering = isinstance(concern, PathFault) and concern.clear_since
            if recovering or concern.finding.identity in taken:
                continue
            if past := barred.get(concern.finding.identity):
                declined = Declined(f"{past.metadata.name} ended as {past.phase} on this fault")
            elif not concern.held or placement.job in concern.waits_for:
                fabric = placement.fabric.metadata.name
                return Proposal(
                    summary=_action(concern), findings=(concern.finding,), fabric=fabric
                )
            else:
                declined = declined or Declined(concern.held)
        return declined

    def review(self, remediation: Remediation, situation: Situation) -> Move | None:
        placement, cause = situation.placement, remediation.spec.proposal.findings[0].identity
        concerns = placement.concerns if placement else ()
        concern = next((c for c in concerns if c.finding.identity == cause), None)
        if not placement or not concern:
            return CAUSE_GONE
        phase, fabric = remediation.phase, placement.fabric
        if phase is Phase.PROPOSED:
            return None
        if concern.held:
            return _held(concern, phase, placement)
        if phase is Phase.APPLYING and concern.answered_by(fabric.status.applied):
            message = f"The {fabric.spec.driver} driver has read the plan back, with no restart."
            return Move(Phase.VERIFYING, "Observed", message)
        if phase is Phase.VERIFYING and remediation.time_in_phase(situation.now) >= _VERIFICATION:
            return _verdict(concern, fabric.status)
        return None


def _action(concern: Concern) -> str:
    place = concern.finding.place
    if not isinstance(concern, PathFault):
        return f"part the large flows on {place}"
    if concern.weight:
        return f"cut {place} to {concern.weight}% of its share"
    return f"drain {place}"


def _held(concern: Concern, phase: Phase, placement: Placement) -> Move | None:
    status = placement.fabric.status
    if isinstance(concern, Collision) and concern.futile:
        return Move(Phase.REVERTED, "NoGain", f"No gain: {_traffic(concern)}.")
    if phase is Phase.APPLYING and status.retry_at:
        return Move(
            Phase.FAILED, "NeverObserved", "It was never seen in force, and is rolled back."
        )
    if phase is Phase.APPLYING and concern.waits_for:
        if placement.job in concern.waits_for:
            return None  # the Fabric has yet to see this job's own consent
        return Move(phase, "Waiting", "Waiting until every job that it would move agrees.")
    return Move(Phase.WITHDRAWN, "Held", f"Withdrawn, since {concern.held}.")


def _verdict(concern: Concern, status: FabricStatus) -> Move | None:
    if isinstance(concern, Collision):
        parted = concern.parted_mbps is not None
        return Move(Phase.ACTIVE, "Verified", f"It helps: {_traffic(concern)}.") if parted else None
    if isinstance(concern, PathFault) and concern.clear_since:
        message = "The path recovered during verification, so the gain cannot be told."
        return Move(Phase.INCONCLUSIVE, "CauseChanged", message)
    if (health := status.condition("PathsHealthy")) and health.reason in (
        "EveryPathBad",
        "NoProbes",
    ):
        return None
    message = f"It helps: probes still find {concern.path} worse than the paths now in use."
    return Move(Phase.ACTIVE, "Verified", message)


def _traffic(collision: Collision) -> str:
    return f"the nodes send {collision.parted_mbps} Mbit/s, against {collision.traffic_mbps} before"
