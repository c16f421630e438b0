"""Evacuate: take a checkpoint, and start a new attempt away from the culprit. It cordons nothing.

It waits until the fault has cost as much as a restart would. However long the fault would have
lasted, the job then loses at most twice what it would with hindsight.

`Applying` is the wait for the checkpoint, and `Verifying` begins with the restart. It is `Active`
for as long as the job keeps off those nodes.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

from paceline.api.account import Signal
from paceline.api.diagnosis import Finding, FindingKind
from paceline.api.job import JobPhase, TrainingJobStatus
from paceline.api.remediation import EvacuationPlan, Proposal, Remediation, Result
from paceline.api.remediation import RemediationPhase as Phase
from paceline.api.units import in_words, span
from paceline.remedies.base import CAUSE_GONE, Context, Declined, Remedy, Transition
from paceline.remedies.stepwise import still_found, verdict

_LONGEST_SILENCE = timedelta(hours=1)


def culprits(findings: Sequence[Finding]) -> list[Finding]:
    """Those whose place is sure, and is one that a job can leave."""
    return [f for f in findings if f.nodes and not f.likely and not f.path]


class Evacuate(Remedy):
    removes_cause = last_resort = True

    def request(self, proposal: Proposal) -> str:
        asks = _plan(proposal).checkpoint
        return "Asked all ranks for a checkpoint." if asks else "Going ahead with no checkpoint."

    def unavailable(self, context: Context) -> str | None:
        return (
            "the job is attached, and its pods are their owner's"
            if context.job.spec.attach
            else None
        )

    def blind(self, context: Context) -> bool:
        return False

    def offer(self, context: Context, history: Sequence[Remediation]) -> Proposal | Declined | None:
        status, rules = context.job.status, context.policy.remedies.evacuate
        busy = any(r.phase is Phase.PROPOSED or r.phase.on_trial for r in history)
        if busy or not context.unanswered or status.phase is not JobPhase.RUNNING:
            return None
        if not (found := culprits(context.unanswered)):
            return Declined("no node is known for sure to be at fault")
        finding = max(found, key=lambda finding: _share_lost(finding, status))
        if past := next((r for r in history if _bars(r, finding, status)), None):
            return Declined(f"{past.metadata.name} ended as {past.phase} on this fault")
        if (lost := _share_lost(finding, status)) < context.least_gain:
            return Declined(f"the fault costs less than {context.policy.least_gain} of a step")
        if lost * (context.now - finding.began) < span(rules.restart_cost):
            return Declined(f"the fault has yet to cost the {rules.restart_cost} of a restart")
        if context.spare_nodes is None:
            return None
        nodes = tuple(dict.fromkeys(finding.nodes))
        if context.spare_nodes < len(nodes):
            return Declined(f"no spare node with room could stand in for {' and '.join(nodes)}")
        return _proposal(finding, nodes, context)

    def review(self, remediation: Remediation, context: Context) -> Transition | None:
        phase, proposal = remediation.phase, remediation.spec.proposal
        if phase is Phase.ACTIVE:
            return None
        if phase is Phase.VERIFYING:
            return _verify(remediation, context)
        if not still_found(proposal, context):
            return CAUSE_GONE
        spares = context.spare_nodes
        if spares is not None and spares < len(_plan(proposal).nodes):
            return Transition(
                Phase.WITHDRAWN, "NoSpareNode", "Withdrawn, since no node is spare now."
            )
        if phase is Phase.PROPOSED and _plan(proposal).checkpoint and _hangs(context):
            return Transition(
                Phase.WITHDRAWN, "CauseChanged", "Withdrawn, since the job now hangs."
            )
        if phase is Phase.APPLYING and not context.rehearsal:
            return _await_checkpoint(remediation, context)
        return None


def _proposal(finding: Finding, nodes: tuple[str, ...], context: Context) -> Proposal:
    status, hangs = context.job.status, _hangs(context)
    asks = Signal.CHECKPOINTS in status.signals and not hangs
    at_stake = context.now - (_running_since(status) or context.now)
    summary = f"restart away from {' and '.join(nodes)}"
    if asks:
        summary = f"take a checkpoint, and {summary}"
    else:
        why = "A hung job cannot save one" if hangs else "The job has no callback to save one"
        summary += (
            f", with no checkpoint. {why}, so all work since its own last is lost: up to the "
            f"{in_words(at_stake)} of this attempt"
        )
    step_ms = None if hangs else context.step_ms
    return Proposal(
        summary=summary,
        findings=(finding,),
        degraded_step_ms=round(step_ms) if step_ms else None,
        predicted_step_ms=round(step_ms * (1 - _share_lost(finding, status))) if step_ms else None,
        evacuation=EvacuationPlan(
            nodes=nodes,
            checkpoint=asks,
            cost_seconds=round(span(context.policy.remedies.evacuate.restart_cost).total_seconds()),
            work_lost_seconds=0 if asks else round(at_stake.total_seconds()),
        ),
    )


def _await_checkpoint(remediation: Remediation, context: Context) -> Transition | None:
    plan, heartbeats = _plan(remediation.spec.proposal), context.heartbeats
    restart = f"Restarting away from {' and '.join(plan.nodes)}."
    if not plan.checkpoint:
        return Transition(Phase.VERIFYING, "Restarting", restart)

    answers = {
        heartbeat.rank: heartbeat.checkpoint
        for heartbeat in heartbeats
        if heartbeat.checkpoint and heartbeat.checkpoint.request == remediation.metadata.name
    }
    if rank := [rank for rank, answer in sorted(answers.items()) if answer.error]:
        why = f"The checkpoint failed on rank {rank[0]} ({answers[rank[0]].error})"
        return Transition(Phase.FAILED, "CheckpointFailed", f"{why}. The job trains on.")
    if answers and len(answers) == heartbeats[0].world_size:
        step = answers[heartbeats[0].rank].after_step
        message = f"All ranks saved a checkpoint after step {step}. {restart}"
        return Transition(Phase.VERIFYING, "Restarting", message, applied_at_step=step + 1)
    patience = context.policy.remedies.evacuate.checkpoint_timeout
    if remediation.time_in_phase(context.now) > span(patience):
        message = f"No checkpoint came within {patience}. The job is not restarted."
        return Transition(Phase.FAILED, "CheckpointTimedOut", message)
    return None


def _verify(remediation: Remediation, context: Context) -> Transition | None:
    status, waited = context.job.status, remediation.time_in_phase(context.now)
    patience = context.policy.remedies.evacuate.start_timeout
    if status.phase is not JobPhase.RUNNING:
        message = f"The new attempt did not start within {patience}."
        return (
            Transition(Phase.FAILED, "NeverStarted", message) if waited > span(patience) else None
        )
    if context.step_ms is None:
        message = "The new attempt has sent no step times, so the gain cannot be told."
        silent = waited > span(patience) + _LONGEST_SILENCE
        return Transition(Phase.INCONCLUSIVE, "NoTelemetry", message) if silent else None
    if before_ms := remediation.spec.proposal.degraded_step_ms:
        result = Result(step_ms=round(context.step_ms), without_remedy_ms=before_ms)
        return verdict(result, context.least_gain)
    return Transition(Phase.ACTIVE, "Verified", "It helps: the job makes steps again.")


def _bars(past: Remediation, finding: Finding, status: TrainingJobStatus) -> bool:
    """A rank that is as slow on another node has a cause that no move will cure."""
    (cause,) = past.spec.proposal.findings
    if past.status and past.status.reason == "NoGain" and past.spec.attempt + 1 == status.attempt:
        return (cause.kind, cause.ranks) == (finding.kind, finding.ranks)
    return (past.ruled_out or past.phase is Phase.FAILED) and cause.identity == finding.identity


def _share_lost(finding: Finding, status: TrainingJobStatus) -> float:
    if finding.kind is FindingKind.HANG:
        return 1.0
    cost_ms = finding.cost_ms or 0
    return cost_ms / (status.baseline.step_ms + cost_ms) if status.baseline else 0.0


def _hangs(context: Context) -> bool:
    return any(finding.kind is FindingKind.HANG for finding in context.findings)


def _running_since(status: TrainingJobStatus) -> datetime | None:
    return running.last_transition_time if (running := status.condition("Running")) else None


def _plan(proposal: Proposal) -> EvacuationPlan:
    assert proposal.evacuation, "every Evacuate proposal has a plan"
    return proposal.evacuation
