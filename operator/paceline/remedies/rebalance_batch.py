"""RebalanceBatch: while a rank is slow, its data-parallel peers run some of its samples.

A working plan looks like recovery. So the ranks' times for each sample say whether the cause lasts,
never the step time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from paceline.api.diagnosis import Finding, FindingKind
from paceline.api.remediation import BatchPlan, Proposal, Remediation, Result, SlowRank
from paceline.api.remediation import RemediationPhase as Phase
from paceline.remedies.base import (
    Cause,
    Context,
    Declined,
    Effects,
    Observation,
    Remedy,
    Ticket,
    switch_of,
    trial_of,
)
from paceline.telemetry.sources.steps import typical_step_ms
from paceline.telemetry.steps import Step
from paceline.wire.batch_plan import SlowRanks, cost, plan_batch
from paceline.wire.directive import MAX_SLOW_RANKS, MAX_SLOWNESS

NO_CONSENT = "the job uses neither balanced() nor BalancedTrainerMixin"
_CLEARLY_SLOWER, _SETTLED_WITHIN = 1.03, 1.25
_IN_THE_LOOP = 0.5
"""Of a finding's cost, that must lie in the forward and backward passes."""


@dataclass(frozen=True)
class _Model:
    """What the forward and backward passes take, at the speeds of some steps."""

    steps: Sequence[Step]
    slow_ranks: SlowRanks

    def ms(self, planned_for: SlowRanks = ()) -> float:
        batch, ranks = self.steps[-1].batch, self.steps[-1].ranks
        assert batch, "only timed steps make a model"
        sizes, lockstep = (batch.sizes,) * ranks, batch.lockstep
        healthy = cost(plan_batch(sizes, (), lockstep), sizes, (), lockstep)
        slowed = cost(plan_batch(sizes, planned_for, lockstep), sizes, self.slow_ranks, lockstep)
        return median(step.batch.compute_ms for step in self.steps if step.batch) * slowed / healthy

    @property
    def lost_ms(self) -> float:
        return self.ms() - replace(self, slow_ranks=()).ms()

    def saved_ms(self, planned_for: SlowRanks) -> float:
        return self.ms() - self.ms(planned_for)


class RebalanceBatch(Remedy):
    instructions = ("slow_ranks",)

    def unavailable(self, context: Context) -> str | None:
        batch = context.steps[-1].batch if context.steps else None
        return batch.obstacle or None if batch else NO_CONSENT

    def propose(
        self, context: Context, history: Sequence[Remediation]
    ) -> Proposal | Declined | None:
        findings, baseline = _slow_compute(context), context.job.status.baseline
        if not context.unanswered or not baseline or any(not r.phase.ended for r in history):
            return None
        if not findings:
            return Declined("it helps a rank that computes slowly, and none is known to")
        tried = (r for r in history if context.still_finds(r.spec.proposal))
        if failed := next((r for r in tried if r.ruled_out or r.phase is Phase.FAILED), None):
            return Declined(f"{failed.metadata.name} ended as {failed.phase} on this fault")
        steps = context.steps[-context.persistence :]
        if not (model := _model(steps, findings)) or not _is_settled(model):
            return None

        unaided = not any(step.batch and step.batch.rebalanced for step in steps)
        if unaided and model.lost_ms < _IN_THE_LOOP * max(f.cost_ms or 0 for f in findings):
            return Declined("the rank loses its time outside the microbatches, as in loading data")
        degraded_ms = typical_step_ms(steps) if unaided else baseline.step_ms + model.lost_ms
        saved_ms = model.saved_ms(model.slow_ranks)
        if saved_ms < context.least_gain * degraded_ms:
            return Declined(
                f"moving samples would gain less than {context.policy.least_gain} of a step; "
                "that takes more samples a step, or more healthy ranks"
            )
        return Proposal(
            summary=f"move samples from {' and '.join(f.place for f in findings)} to its peers",
            findings=findings,
            degraded_step_ms=round(degraded_ms),
            predicted_step_ms=round(degraded_ms - saved_ms),
            batch=BatchPlan(
                slow_ranks=tuple(SlowRank(rank=r, slowness=by) for r, by in model.slow_ranks),
                lost_ms=round(model.lost_ms, 3),
            ),
        )

    def effects(self, remediation: Remediation, ticket: Ticket) -> Effects:
        return Effects(instructions={"slow_ranks": _planned(remediation.spec.proposal)})

    def observe(self, remediation: Remediation, context: Context) -> Observation:
        proposal, steps = remediation.spec.proposal, context.steps
        findings = _slow_compute(context)
        if not any(map(proposal.answers, findings)):
            return Observation(Cause.GONE)
        if not steps:
            return Observation(Cause.UNKNOWN)
        seen = switch_of(remediation, steps[-1])
        recent = _model(steps[-context.persistence - 1 :], findings)
        if recent and _is_settled(recent) and _outdated(proposal, recent, context):
            # A fault that has ended is left to close, so that it is not called a change.
            return replace(seen, cause=Cause.CHANGED if recent.slow_ranks else Cause.SAME)

        trial = trial_of(remediation, context)
        if not (trial and trial.steps[0].runs_wholly(remediation.metadata.name)):
            return seen
        model = _model(trial.steps, findings)
        if not (model and _is_settled(model) and proposal.batch and proposal.degraded_step_ms):
            return seen
        without_ms = proposal.degraded_step_ms + model.lost_ms - proposal.batch.lost_ms
        result = Result(step_ms=round(trial.step_ms), without_remedy_ms=round(without_ms))
        return replace(seen, result=result)


def _slow_compute(context: Context) -> tuple[Finding, ...]:
    return tuple(
        finding
        for finding in context.findings
        if finding.kind is FindingKind.COMPUTE
        and finding.ranks
        and not (finding.likely or finding.quiet_since)
    )


def _model(steps: Sequence[Step], findings: Sequence[Finding]) -> _Model | None:
    """None unless all the steps were timed."""
    timed = [step.batch.slowness for step in steps if step.batch and step.batch.slowness]
    if not timed or len(timed) < len(steps):
        return None
    ranks = sorted({rank for f in findings for rank in f.ranks if rank < len(timed[0])})
    factors = ((rank, round(median(each[rank] for each in timed), 2)) for rank in ranks)
    slow = tuple((rank, min(by, MAX_SLOWNESS)) for rank, by in factors if by >= _CLEARLY_SLOWER)
    return _Model(steps, slow[:MAX_SLOW_RANKS])


def _is_settled(model: _Model) -> bool:
    """A fault that has just moved leaves a mixture of steps."""
    return all(
        1 / _SETTLED_WITHIN < step.batch.slowness[rank] / usual < _SETTLED_WITHIN
        for rank, usual in model.slow_ranks
        for step in model.steps
        if step.batch
    )


def _outdated(proposal: Proposal, now: _Model, context: Context) -> bool:
    better_by_ms = now.ms(_planned(proposal)) - now.ms(now.slow_ranks)
    return better_by_ms >= context.least_gain * typical_step_ms(now.steps)


def _planned(proposal: Proposal) -> SlowRanks:
    assert proposal.batch, "every RebalanceBatch proposal has a plan"
    return tuple((each.rank, each.slowness) for each in proposal.batch.slow_ranks)
