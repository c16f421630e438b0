"""One turn of the loop: detect, move the remediations on, and choose what to propose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from paceline.api.account import Decision, Signal
from paceline.api.diagnosis import Health
from paceline.api.job import JobPhase, TrainingJob, TrainingJobStatus
from paceline.api.policy import RemedyName, StragglerPolicySpec
from paceline.api.remediation import Remediation
from paceline.detect.diagnosis import Diagnosis
from paceline.detect.job import diagnose_job
from paceline.engine import decisions as journal
from paceline.engine.health import NOT_RUNNING, Verdict, judge, unanswered
from paceline.engine.rank_conditions import with_library_state, with_rank_conditions
from paceline.policy import lifecycle
from paceline.policy.attempts import end_if_outlived, follow_evacuations
from paceline.policy.choice import choose, new_remediation
from paceline.policy.cluster_state import ClusterState
from paceline.remedies import REMEDIES
from paceline.remedies.base import Context, Placement
from paceline.telemetry.sources.steps import Window
from paceline.telemetry.store import GangWindow

_UNREMARKABLE, _DEFAULTS = ClusterState(), StragglerPolicySpec()


@dataclass(frozen=True)
class Assessment:
    status: TrainingJobStatus
    """The job's status with its health brought up to date. The step time is left as it was."""
    remediations: tuple[Remediation, ...]
    """The given ones, in the same order, each after at most one transition."""
    proposed: Remediation | None = None
    step_ms: float | None = None
    decisions: tuple[Decision, ...] = ()
    """Those of this turn. The status has them too."""

    @property
    def all_remediations(self) -> tuple[Remediation, ...]:
        return (*self.remediations, self.proposed) if self.proposed else self.remediations


def assess(
    job: TrainingJob,
    window: Window | None,
    policy: StragglerPolicySpec | None,
    remediations: Sequence[Remediation],
    now: datetime,
    gang: GangWindow | None = None,
    placement: Placement | None = None,
    circumstances: ClusterState = _UNREMARKABLE,
) -> Assessment:
    """All state comes in through the arguments, so a restarted caller carries straight on."""
    status = job.status
    if not status.phase.ended:
        status = follow_evacuations(status, remediations, now)
    current = tuple(end_if_outlived(remediation, status, now) for remediation in remediations)
    idle = status.phase.ended or status.phase is JobPhase.SUSPENDED
    if idle or status.attempt != job.status.attempt:
        status = status.replace(findings=(), remedy=None, remedies=(), signals=(), evidence=())
        outcome = Assessment(_with_verdict(status, NOT_RUNNING, now), current)
    else:
        status, diagnosis = _diagnosed(status, window, gang, placement, policy or _DEFAULTS, now)
        status = status.replace(evidence=circumstances.evidence if status.findings else ())
        context = Context(
            job=job.replace(status=status),
            steps=window.steps if window and diagnosis.judged else (),
            heartbeats=tuple(heard.heartbeat for heard in gang.heartbeats) if gang else (),
            step_ms=diagnosis.step_ms,
            unanswered=unanswered(status.findings, current) if diagnosis.heard else (),
            placement=placement,
            spare_nodes=circumstances.spare_nodes,
            policy=policy or _DEFAULTS,
            mode=None,
            rehearsal=circumstances.rehearsal,
            now=now,
        )
        outcome = _decided(context, diagnosis, current, policy, circumstances)

    made = journal.decisions(job.status, outcome.status, remediations, outcome.remediations, now)
    if not made:
        return outcome
    kept = (*outcome.status.decisions, *made)[-journal.KEPT_DECISIONS :]
    return replace(outcome, status=outcome.status.replace(decisions=kept), decisions=made)


def _diagnosed(
    status: TrainingJobStatus,
    window: Window | None,
    gang: GangWindow | None,
    placement: Placement | None,
    policy: StragglerPolicySpec,
    now: datetime,
) -> tuple[TrainingJobStatus, Diagnosis]:
    own = status.replace(findings=tuple(f for f in status.findings if not f.path))
    diagnosis = diagnose_job(own, window, gang, policy, now)
    on_paths = (issue.finding for issue in (placement.issues if placement else ()))
    diagnosis = replace(diagnosis, findings=(*diagnosis.findings, *on_paths))

    step, heartbeats = window.steps[-1] if window else None, gang.heartbeats if gang else ()
    signals = {
        Signal.STEP_TIMES: step or heartbeats,
        Signal.INSPECTOR: gang and gang.arrived,
        Signal.PIPELINE: step and step.pipeline,
        Signal.BUCKETS: step and step.reduction,
        Signal.PATH_PROBES: placement and placement.fabric.spec.paths,
        Signal.CHECKPOINTS: heartbeats and all(heard.heartbeat.checkpoint for heard in heartbeats),
    }
    status = status.replace(
        baseline=diagnosis.baseline,
        findings=diagnosis.findings,
        past_findings=diagnosis.past,
        signals=tuple(signal for signal, present in signals.items() if present),
    )
    status = with_library_state(status, (heard.heartbeat for heard in heartbeats), now)
    return with_rank_conditions(status, step, now) if step else status, diagnosis


def _decided(
    context: Context,
    diagnosis: Diagnosis,
    remediations: Sequence[Remediation],
    policy: StragglerPolicySpec | None,
    circumstances: ClusterState,
) -> Assessment:
    job, status, now = context.job, context.job.status, context.now
    contexts = {
        name: replace(context, mode=policy.remedies.mode(name) if policy else None)
        for name in RemedyName
    }
    remediations = lifecycle.advance(remediations, contexts, job, policy, circumstances, now)

    seeing = [name for name in RemedyName if diagnosis.judged or not REMEDIES[name].blind(context)]
    choice, proposed = choose({name: contexts[name] for name in seeing}, remediations), None
    if choice.remedy and choice.proposal:
        proposed = new_remediation(job, choice.remedy, choice.proposal, remediations)

    standings = {standing.name: standing for standing in status.remedies} | choice.standings
    status = _with_verdict(status, judge(diagnosis, remediations, status.conditions), now).replace(
        remedies=tuple(filter(None, map(standings.get, RemedyName))),
        remedy=next((r.spec.remedy for r in reversed(remediations) if r.phase.in_force), None),
    )
    return Assessment(status, remediations, proposed, diagnosis.step_ms)


def _with_verdict(status: TrainingJobStatus, verdict: Verdict, now: datetime) -> TrainingJobStatus:
    healthy = None if verdict.health is Health.UNKNOWN else verdict.health is Health.HEALTHY
    status = status.with_condition("Healthy", healthy, verdict.reason, verdict.message, now)
    return status.replace(health=verdict.health)
