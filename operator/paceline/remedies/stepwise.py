"""How a remedy that acts inside the training process is tried: by the steps that run with it.

A working remedy looks like recovery, and a fault that ends by itself flatters a useless one.
So it is verified and withdrawn on its cause, never on step time alone.
"""

from abc import abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from itertools import takewhile

from paceline.api.diagnosis import Finding
from paceline.api.policy import MAX_PERSISTENCE_STEPS
from paceline.api.remediation import Proposal, Remediation, Result
from paceline.api.remediation import RemediationPhase as Phase
from paceline.remedies.base import CAUSE_GONE, Context, Declined, Remedy, Transition
from paceline.telemetry.steps import Step

VERIFICATION_STEPS = 5
# A busy kubelet may take a minute to project an annotation, and the ranks a few steps to agree.
_APPLY_TIME, _APPLY_STEPS = timedelta(minutes=2), 10
_REMEMBERED, _REMEMBERED_STEPS = timedelta(minutes=10), 200


class StepwiseRemedy(Remedy):
    @abstractmethod
    def propose(
        self,
        findings: Sequence[Finding],
        steps: Sequence[Step],
        undecided: Sequence[Proposal],
        least_gain: float,
    ) -> Proposal | Declined:
        """An answer to the findings.

        Args:
            steps: Recent ones. All ran unaided, or all under one verified proposal.
            undecided: Earlier proposals for this same fault, whose gain could not be told.
        """

    @abstractmethod
    def observed(self, proposal: Proposal, step: Step) -> bool:
        """Whether the step's telemetry shows the proposal in force."""

    @abstractmethod
    def same_cause(self, proposal: Proposal, step: Step) -> bool:
        """Whether the fault in this step is still the one that the proposal was made for."""

    @abstractmethod
    def outdated(
        self,
        proposal: Proposal,
        findings: Sequence[Finding],
        steps: Sequence[Step],
        least_gain: float,
    ) -> bool:
        """Whether the fault has changed so much that a verified proposal is worth giving up."""

    @abstractmethod
    def measure(self, proposal: Proposal, steps: Sequence[Step]) -> Result:
        """Steps that ran with the proposal, against what they would have taken without it."""

    def blind(self, context: Context) -> bool:
        return not context.steps

    def offer(self, context: Context, history: Sequence[Remediation]) -> Proposal | Declined | None:
        findings = [finding for finding in context.findings if not finding.path]
        recent = context.steps[-context.persistence :]
        busy = any(not remediation.phase.ended for remediation in history)
        if not findings or busy or not self._comparable(recent, history):
            return None

        tried = [r for r in history if self._tried_on_this_cause(r.spec.proposal, context)]
        if failed := next((r for r in tried if r.ruled_out or r.phase is Phase.FAILED), None):
            return Declined(f"{failed.metadata.name} ended as {failed.phase} on this fault")
        undecided = [
            r.spec.proposal
            for r in tried
            if r.phase is Phase.INCONCLUSIVE and r.status and r.status.reason != "Superseded"
        ]
        answer = self.propose(
            [f for f in findings if not f.likely], recent, undecided, context.least_gain
        )
        if isinstance(answer, Declined):
            return answer

        # A fault that has just moved or ended leaves a mixture of steps. Wait for it to settle.
        needed = _steps_to_settle(context, history)
        if sum(self.same_cause(answer, step) for step in context.steps[-needed:]) == needed:
            return answer
        restless = f"faults have come and gone, so this one must first hold for {needed} steps"
        return Declined(restless) if needed > len(recent) else None

    def review(self, remediation: Remediation, context: Context) -> Transition | None:
        phase, proposal = remediation.phase, remediation.spec.proposal
        if phase is Phase.VERIFYING:
            return self._verify(proposal, context.steps, context.least_gain)
        if not still_found(proposal, context):
            return CAUSE_GONE
        # One step more than a finding takes to close, so that a recovery is not called a change.
        recent = context.steps[-context.persistence - 1 :]
        if len(recent) > context.persistence and (
            self.outdated(proposal, context.findings, recent, context.least_gain)
            if phase is Phase.ACTIVE
            else not any(self.same_cause(proposal, step) for step in recent)
        ):
            message = "Withdrawn, since the fault is no longer the one that it was made for."
            return Transition(Phase.WITHDRAWN, "CauseChanged", message)
        if phase is Phase.APPLYING:
            return await_switch(remediation, context, self.observed(proposal, recent[-1]))
        return None

    def _comparable(self, steps: Sequence[Step], history: Sequence[Remediation]) -> bool:
        """A proposal is judged against the job as it runs unaided, or under a verified remedy."""
        return not any(step.directed_order for step in steps) or any(
            all(self.observed(r.spec.proposal, step) for step in steps)
            for r in history
            if r.phase is Phase.WITHDRAWN and r.status and r.status.result
        )

    def _tried_on_this_cause(self, proposal: Proposal, context: Context) -> bool:
        return still_found(proposal, context) and self.same_cause(proposal, context.steps[-1])

    def _verify(
        self, proposal: Proposal, steps: Sequence[Step], least_gain: float
    ) -> Transition | None:
        # The step of the switch overlaps the old plan's last one, so it is left out.
        latest_first = takewhile(lambda step: self.observed(proposal, step), reversed(steps))
        trial = [step for step in latest_first if step.number > step.directive.since_step]
        trial = trial[:VERIFICATION_STEPS][::-1]

        if not self.observed(proposal, steps[-1]):
            message = "The job stopped running it during verification."
            return Transition(Phase.INCONCLUSIVE, "Interrupted", message)
        if sum(not self.same_cause(proposal, step) for step in trial) > 1:
            message = "The fault changed during verification, so the gain cannot be told."
            return Transition(Phase.INCONCLUSIVE, "CauseChanged", message)
        if len(trial) < VERIFICATION_STEPS:
            return None
        return verdict(self.measure(proposal, trial), least_gain)


def await_switch(remediation: Remediation, context: Context, observed: bool) -> Transition | None:
    """`observed` is whether the latest step shows the proposal in force."""
    latest = context.steps[-1]
    if observed:
        step = latest.directive.since_step
        message = f"All ranks switched at step {step}, with no restart."
        return Transition(Phase.VERIFYING, "Observed", message, applied_at_step=step)

    refusal = latest.directive.refusal
    if refusal and refusal.remediation == remediation.metadata.name:
        return Transition(Phase.FAILED, "Refused", f"The ranks refused it ({refusal.reason}).")
    patience = max(_APPLY_TIME, _APPLY_STEPS * timedelta(milliseconds=latest.duration_ms))
    overdue = remediation.time_in_phase(context.now) > patience and not context.rehearsal
    if overdue and len(context.steps) >= _APPLY_STEPS:
        return Transition(Phase.FAILED, "NeverObserved", "Telemetry never showed it in force.")
    return None


def verdict(result: Result, least_gain: float) -> Transition:
    times = f"a step takes {result.step_ms} ms, against {result.without_remedy_ms} ms without it"
    if result.step_ms <= result.without_remedy_ms * (1 - least_gain / 2):
        return Transition(Phase.ACTIVE, "Verified", f"It helps: {times}.", result=result)
    return Transition(Phase.REVERTED, "NoGain", f"No gain: {times}.", result=result)


def still_found(proposal: Proposal, context: Context) -> bool:
    present = {finding.identity for finding in context.findings}
    return any(finding.identity in present for finding in proposal.findings)


def _steps_to_settle(context: Context, history: Sequence[Remediation]) -> int:
    """It doubles with each recent remedy, after the first, that its fault did not outlast."""
    step = timedelta(milliseconds=context.steps[-1].duration_ms)
    since = context.now - max(_REMEMBERED, _REMEMBERED_STEPS * step)
    in_vain = sum(
        status.reason in ("CauseGone", "CauseChanged")
        and status.result is None
        and status.last_transition_time > since
        for remediation in history
        if (status := remediation.status)
    )
    return min(context.persistence << max(0, in_vain - 1), MAX_PERSISTENCE_STEPS)
