"""Evacuate: take a checkpoint, and start a new attempt away from the culprit. It cordons nothing.

It waits until the fault has cost as much as a restart would. However long the fault would have
lasted, the job then loses at most twice what it would with hindsight. Where samples have been
rebalanced, only what is still being lost counts.

`Applying` is the wait for the checkpoint, and `Verifying` begins with the restart. It is `Active`
for as long as the job keeps off those nodes.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from paceline.api.account import Signal
from paceline.api.diagnosis import Finding, FindingKind
from paceline.api.job import EVACUATE_ANNOTATION, JobPhase, TrainingJob, TrainingJobStatus
from paceline.api.pause import parse_time
from paceline.api.remediation import EvacuationPlan, Proposal, Remediation, Result
from paceline.api.remediation import RemediationPhase as Phase
from paceline.api.units import in_words, span
from paceline.remedies.base import (
    Cause,
    Context,
    Deadline,
    Declined,
    Effects,
    Observation,
    Reason,
    Remedy,
    Ticket,
)

NO_SPARE_NODE = "no spare node"
_LOSES_ITS_PLACE = "a restart would give up the job's quota and its place in Kueue's queue"
_LONGEST_SILENCE = _REQUEST_LASTS = timedelta(hours=1)


class Request(NamedTuple):
    """An evacuation that someone has asked for, with an annotation."""

    nodes: tuple[str, ...]
    at: datetime

    @property
    def text(self) -> str:
        return f"{','.join(self.nodes)} {self.at.isoformat(timespec='seconds')}"


def open_request(job: TrainingJob, history: Sequence[Remediation], now: datetime) -> Request | None:
    text = job.metadata.annotations.get(EVACUATE_ANNOTATION, "")
    nodes, _, time = text.strip().partition(" ")
    if not (at := parse_time(time)) or abs(now - at) > _REQUEST_LASTS:
        return None
    request = Request(tuple(sorted(set(nodes.split(",")))), at)
    plans = (remediation.spec.proposal.evacuation for remediation in history)
    return None if any(plan and plan.request == request.text for plan in plans) else request


def culprits(findings: Sequence[Finding]) -> list[Finding]:
    """Those whose place is sure, and is one that a job can leave."""
    return [f for f in findings if f.nodes and not f.likely and not f.path]


class Evacuate(Remedy):
    removes_cause = hides_cause = restarts = True

    def request(self, proposal: Proposal) -> str:
        asks = _plan(proposal).checkpoint
        return "Asked all ranks for a checkpoint." if asks else "Going ahead with no checkpoint."

    def unavailable(self, context: Context) -> str | None:
        return (
            "the job is attached, and its pods are their owner's"
            if context.job.spec.attach
            else None
        )

    def propose(
        self, context: Context, history: Sequence[Remediation]
    ) -> Proposal | Declined | None:
        status, rules = context.job.status, context.policy.remedies.evacuate
        busy = any(r.phase is Phase.PROPOSED or r.phase.on_trial for r in history)
        if busy or status.phase is not JobPhase.RUNNING:
            return None
        if request := open_request(context.job, history, context.now):
            return _by_hand(request, context)
        shares = {finding: _share_lost(finding, status) for finding in context.unanswered}
        shares |= {f: _share_left(result, status) for f, result in context.rebalanced}
        if not shares:
            return None
        if not (found := culprits(list(shares))):
            return Declined("no node is known for sure to be at fault")
        finding = max(found, key=shares.__getitem__)
        if past := next((r for r in history if _bars(r, finding, status)), None):
            return Declined(f"{past.metadata.name} ended as {past.phase} on this fault")
        if (lost := shares[finding]) < context.least_gain:
            return Declined(f"the fault costs less than {context.policy.least_gain} of a step")
        if context.is_queued and not context.hang:
            return Declined(f"{_LOSES_ITS_PLACE}, so only `paceline evacuate` moves it")
        nodes = tuple(dict.fromkeys(finding.nodes))
        if lacking := _lacks_room(nodes, context):
            return lacking
        quiet = timedelta(seconds=finding.quiet_seconds or 0)
        if context.now < (due := finding.began + quiet + span(rules.restart_cost) / lost):
            return Declined(
                f"it waits until the fault has cost the {rules.restart_cost} of a restart, "
                f"which will be at {due:%H:%M:%S} UTC"
            )
        # However cheap a restart is, the other remedies may need a few more steps for their plans.
        steps_ms = 2 * context.persistence * context.pace.step_ms if context.pace else 0
        is_young = context.now < finding.since + timedelta(milliseconds=steps_ms)
        if context.spare_nodes is None or (is_young and not context.hang):
            return None
        return _proposal((finding,), nodes, lost, context)

    def effects(self, remediation: Remediation, ticket: Ticket) -> Effects:
        plan = _plan(remediation.spec.proposal)
        if remediation.phase is Phase.APPLYING:
            return Effects(checkpoint=plan.checkpoint)
        return Effects(avoided_nodes=plan.nodes)

    def observe(self, remediation: Remediation, context: Context) -> Observation:
        phase, proposal = remediation.phase, remediation.spec.proposal
        if phase is Phase.ACTIVE:
            return Observation()  # the nodes that it has left can no longer be measured
        if phase is Phase.VERIFYING:
            return _new_attempt(proposal, context)
        if not (_plan(proposal).request or context.still_finds(proposal)):
            return Observation(Cause.GONE)
        if context.spare_nodes is not None and context.spare_nodes < len(_plan(proposal).nodes):
            return Observation(obstacle=Reason("NoSpareNode", "no node is spare now"))
        if phase is Phase.APPLYING:
            return _checkpoint(remediation, context)
        return Observation(
            Cause.CHANGED if _plan(proposal).checkpoint and context.hang else Cause.SAME
        )


def _lacks_room(nodes: Sequence[str], context: Context) -> Declined | None:
    if context.spare_nodes is None or context.spare_nodes >= len(nodes):
        return None
    return Declined(f"{NO_SPARE_NODE} with room could stand in for {' and '.join(nodes)}")


def _by_hand(request: Request, context: Context) -> Proposal | Declined | None:
    if context.spare_nodes is None or context.spare_nodes < len(request.nodes):
        return _lacks_room(request.nodes, context)
    found = tuple(f for f in culprits(context.findings) if set(f.nodes) <= set(request.nodes))
    proposal = _proposal(found[:1], request.nodes, 0, context)
    plan = _plan(proposal).replace(request=request.text)
    return proposal.replace(evacuation=plan, predicted_step_ms=None)


def _proposal(
    findings: tuple[Finding, ...], nodes: tuple[str, ...], share_lost: float, context: Context
) -> Proposal:
    status, hangs = context.job.status, context.hang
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
    if context.is_queued:
        summary += ". The job goes to the back of Kueue's queue"
    step_ms = context.pace.step_ms if context.pace else None
    return Proposal(
        summary=summary,
        findings=findings,
        degraded_step_ms=round(step_ms) if step_ms else None,
        predicted_step_ms=round(step_ms * (1 - share_lost)) if step_ms else None,
        evacuation=EvacuationPlan(
            nodes=nodes,
            checkpoint=asks,
            cost_seconds=round(span(context.policy.remedies.evacuate.restart_cost).total_seconds()),
            work_lost_seconds=0 if asks else round(at_stake.total_seconds()),
        ),
    )


def _checkpoint(remediation: Remediation, context: Context) -> Observation:
    plan, heartbeats = _plan(remediation.spec.proposal), context.heartbeats
    restart = f"Restarting away from {' and '.join(plan.nodes)}."
    if not plan.checkpoint:
        return Observation(applied=True, detail=restart)

    answers = {
        heartbeat.rank: heartbeat.checkpoint
        for heartbeat in heartbeats
        if heartbeat.checkpoint and heartbeat.checkpoint.request == remediation.metadata.name
    }
    if rank := [rank for rank, answer in sorted(answers.items()) if answer.error]:
        why = f"The checkpoint failed on rank {rank[0]} ({answers[rank[0]].error})"
        return Observation(failure=Reason("CheckpointFailed", f"{why}. The job trains on."))
    if answers and len(answers) == heartbeats[0].world_size:
        step = answers[heartbeats[0].rank].after_step
        detail = f"All ranks saved a checkpoint after step {step}. {restart}"
        return Observation(applied=True, applied_at_step=step + 1, detail=detail)
    patience = context.policy.remedies.evacuate.checkpoint_timeout
    message = f"No checkpoint came within {patience}. The job is not restarted."
    return Observation(deadline=Deadline(span(patience), Reason("CheckpointTimedOut", message)))


def _new_attempt(proposal: Proposal, context: Context) -> Observation:
    patience = context.policy.remedies.evacuate.start_timeout
    if context.job.status.phase is not JobPhase.RUNNING:
        late = Reason("NeverStarted", f"The new attempt did not start within {patience}.")
        return Observation(deadline=Deadline(span(patience), late))
    if _plan(proposal).request:  # whoever asked may know more than step times show
        return Observation(helps=True, detail="the job runs away from those nodes, as was asked")
    if not context.pace:
        return Observation(deadline=Deadline(span(patience) + _LONGEST_SILENCE))
    if not (before_ms := proposal.degraded_step_ms):
        return Observation(helps=True, detail="the job makes steps again")
    return Observation(
        result=Result(step_ms=round(context.pace.step_ms), without_remedy_ms=before_ms)
    )


def _bars(past: Remediation, finding: Finding, status: TrainingJobStatus) -> bool:
    """A rank that is as slow on another node has a cause that no move will cure."""
    if not past.spec.proposal.findings:
        return False
    (cause,) = past.spec.proposal.findings
    if past.reason == "NoGain" and past.spec.attempt + 1 == status.attempt:
        return (cause.kind, cause.ranks) == (finding.kind, finding.ranks)
    return (past.ruled_out or past.phase is Phase.FAILED) and cause.identity == finding.identity


def _share_lost(finding: Finding, status: TrainingJobStatus) -> float:
    if finding.kind is FindingKind.HANG:
        return 1.0
    cost_ms = finding.cost_ms or 0
    return cost_ms / (status.baseline.step_ms + cost_ms) if status.baseline else 0.0


def _share_left(result: Result, status: TrainingJobStatus) -> float:
    return max(0.0, 1 - status.baseline.step_ms / max(1, result.step_ms)) if status.baseline else 0


def _running_since(status: TrainingJobStatus) -> datetime | None:
    return running.last_transition_time if (running := status.condition("Running")) else None


def _plan(proposal: Proposal) -> EvacuationPlan:
    assert proposal.evacuation, "every Evacuate proposal has a plan"
    return proposal.evacuation
