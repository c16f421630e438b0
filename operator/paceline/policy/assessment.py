"""One turn of the loop: detect, move the remediations on, and choose what to propose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from paceline.api.base import with_condition
from paceline.api.diagnosis import Health
from paceline.api.job import TrainingJob, TrainingJobStatus
from paceline.api.policy import RemedyName, StragglerPolicySpec
from paceline.api.remediation import Remediation, RemediationPhase
from paceline.detect.job import diagnose_job
from paceline.policy import lifecycle
from paceline.policy.choice import consider, new_remediation
from paceline.policy.health import NOT_RUNNING, Verdict, judge
from paceline.policy.rank_conditions import with_rank_conditions
from paceline.remedies import REMEDIES
from paceline.remedies.base import Move, Placement, Situation
from paceline.telemetry.gang import GangWindow
from paceline.telemetry.history import Window


@dataclass(frozen=True)
class Assessment:
    status: TrainingJobStatus
    """The job's status with its health brought up to date. The step time is left as it was."""
    remediations: tuple[Remediation, ...]
    """The given ones, in the same order, each after at most one transition."""
    proposed: Remediation | None = None
    step_ms: float | None = None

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
) -> Assessment:
    """All state comes in through the arguments, so a restarted caller carries straight on."""
    status, thresholds = job.status, policy or StragglerPolicySpec()
    remediations = tuple(_end_if_outlived(r, status, now) for r in remediations)
    if status.phase.ended:
        status = status.replace(findings=(), remedy=None, remedies=())
        return Assessment(_with_verdict(status, NOT_RUNNING, now), remediations)

    own = status.replace(findings=tuple(f for f in status.findings if not f.path))
    diagnosis = diagnose_job(own, window, gang, thresholds, now)
    on_paths = (concern.finding for concern in (placement.concerns if placement else ()))
    diagnosis = replace(diagnosis, findings=(*diagnosis.findings, *on_paths))
    status = status.replace(
        baseline=diagnosis.baseline, findings=diagnosis.findings, past_findings=diagnosis.past
    )
    if window:
        status = with_rank_conditions(status, window.steps[-1], now)
    situation = Situation(
        steps=window.steps if window and diagnosis.judged else (),
        findings=status.findings,
        persistence=thresholds.persistence.steps,
        placement=placement,
        mode=None,
        now=now,
    )
    situations = {
        name: replace(situation, mode=policy.remedies.mode(name) if policy else None)
        for name in RemedyName
    }
    remediations = tuple(lifecycle.advance(r, situations[r.spec.remedy]) for r in remediations)

    standings, offers = {standing.name: standing for standing in status.remedies}, {}
    for name, remedy in REMEDIES.items():
        if diagnosis.judged or not remedy.blind(situation):
            standings[name], offer = consider(name, situations[name], remediations)
            if offer:
                offers[name] = offer
    status = status.replace(remedies=tuple(filter(None, map(standings.get, RemedyName))))
    proposed = None
    if offers:
        # A remedy that removes the cause predicts no step time, and goes first.
        best = min(offers, key=lambda name: offers[name].predicted_step_ms or 0)
        proposed = new_remediation(job, best, offers[best], remediations)

    verdict = judge(diagnosis, remediations, status.conditions)
    status = _with_verdict(status, verdict, now).replace(
        remedy=next((r.spec.remedy for r in remediations if r.phase.in_force), None)
    )
    return Assessment(status, remediations, proposed, diagnosis.step_ms)


def _end_if_outlived(
    remediation: Remediation, status: TrainingJobStatus, now: datetime
) -> Remediation:
    current = remediation.spec.attempt == status.attempt and not status.phase.ended
    if current or remediation.phase.ended:
        return remediation
    message = "The attempt that it was made for has ended."
    move = Move(RemediationPhase.WITHDRAWN, "AttemptEnded", message)
    return lifecycle.moved(remediation, move, now)


def _with_verdict(status: TrainingJobStatus, verdict: Verdict, now: datetime) -> TrainingJobStatus:
    healthy = None if verdict.health is Health.UNKNOWN else verdict.health is Health.HEALTHY
    conditions = with_condition(
        status.conditions,
        "Healthy",
        healthy,
        reason=verdict.reason,
        message=verdict.message,
        now=now,
    )
    return status.replace(health=verdict.health, conditions=conditions)
