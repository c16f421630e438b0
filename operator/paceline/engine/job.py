"""One job's control loop: detect, track, advance, choose, and work out the effects.

`JobEngine` holds the job's telemetry and records every input. `decide` is a function of one
snapshot alone, so it may run on any thread, and a restarted caller carries straight on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from paceline.api.account import Decision
from paceline.api.base import Event
from paceline.api.job import JobPhase, TrainingJob
from paceline.api.policy import StragglerPolicySpec
from paceline.api.remediation import Remediation
from paceline.detect.findings import Diagnosis, diagnose
from paceline.engine import decisions, effects, health, older_ranks, status_fields
from paceline.engine.accounting import time_account
from paceline.engine.events import job_events
from paceline.engine.next_step import next_step
from paceline.engine.relearning import relearn
from paceline.engine.step_time import with_step_time
from paceline.policy import lifecycle
from paceline.policy.attempts import follow_evacuations
from paceline.policy.choice import Choice, choose
from paceline.policy.inputs import JobInputs
from paceline.policy.pruning import prunable
from paceline.recording.recorder import Recorder
from paceline.remedies.base import Context
from paceline.telemetry.group_waits import GroupWaits
from paceline.telemetry.sources.base import Delivery, Host
from paceline.telemetry.store import Telemetry, TelemetryStore
from paceline.wire.reports import NicAnomaly, PodReport

_DEFAULTS = StragglerPolicySpec()


@dataclass(frozen=True)
class Snapshot:
    inputs: JobInputs
    telemetry: Telemetry
    now: datetime
    step_time_shown: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What the caller must store and publish, in this order. It may die between any two."""

    job: TrainingJob
    """With its new status."""
    events: tuple[Event, ...]
    remediations: tuple[Remediation, ...]
    """The given ones, in the same order, each after at most one transition."""
    directive: str | None
    """None if the published one will do."""
    checkpoint_request: str | None
    proposed: Remediation | None
    deletions: Sequence[Remediation]

    diagnosis: Diagnosis
    decisions: tuple[Decision, ...]
    """Those of this pass. The status has them too."""
    relearning: bool

    @property
    def kept(self) -> tuple[Remediation, ...]:
        """The job's Remediations once all is stored."""
        every = *self.remediations, self.proposed
        return tuple(r for r in every if r and r not in self.deletions)


def decide(snapshot: Snapshot) -> Outcome:
    inputs, now = snapshot.inputs, snapshot.now
    telemetry = older_ranks.with_instructions(snapshot.telemetry, inputs.remediations)
    job, policy = inputs.job, inputs.policy or _DEFAULTS
    status = job.status
    if not status.phase.ended:
        status = follow_evacuations(status, inputs.remediations, now)
    remediations = tuple(lifecycle.end_if_outlived(r, status, now) for r in inputs.remediations)
    diagnosis, choice, relearning = Diagnosis(status.baseline), Choice({}), None

    idle = status.phase.ended or status.phase is JobPhase.SUSPENDED or status.is_requeued
    if idle or status.attempt != job.status.attempt:
        status = status.replace(findings=(), remedy=None, remedies=(), signals=(), evidence=())
        status = health.with_verdict(status, health.NOT_RUNNING, now)
    else:
        # Detect and track: what is slow, and since when.
        diagnosis = diagnose(telemetry, status, policy, now)
        status, diagnosis, relearning = relearn(job.replace(status=status), diagnosis)
        status = status_fields.with_diagnosis(status, diagnosis, telemetry, inputs, now)

        # Advance the remedies under way, and choose at most one more.
        context = Context(
            job=job.replace(status=status),
            steps=telemetry.window.steps if telemetry.window and diagnosis.pace else (),
            heartbeats=tuple(received.heartbeat for received in telemetry.heartbeats.latest),
            waits=GroupWaits(telemetry.heartbeats),
            pace=diagnosis.pace,
            unanswered=health.unanswered(status.findings, remediations) if diagnosis.heard else (),
            placement=inputs.placement,
            spare_nodes=inputs.cluster.spare_nodes,
            is_queued=inputs.cluster.is_queued,
            policy=policy,
            now=now,
        )
        remediations = lifecycle.advance(remediations, context, inputs)
        if diagnosis.heard:  # one that has just been verified leaves less to do
            context = replace(
                context,
                unanswered=health.unanswered(context.unanswered, remediations),
                rebalanced=health.rebalanced(status.findings, remediations),
            )
        choice = choose(context, remediations, inputs)
        status = status_fields.with_remedies(status, remediations, choice)
        verdict = health.judge(status, diagnosis, remediations, telemetry, now)
        status = health.with_verdict(status, verdict, now)

    # Work out what to tell people, and what to ask of the ranks.
    stored, step_ms = (
        inputs.stored or job.status,
        diagnosis.pace.step_ms if diagnosis.pace else None,
    )
    made = decisions.between(job.status, status, inputs.remediations, remediations, now)
    status = with_step_time(status, stored, diagnosis.pace, policy, snapshot.step_time_shown, now)
    status = status.replace(
        paused=None if status.phase.ended else status_fields.pause_in_words(inputs, now),
        next_step=next_step(job.replace(status=status), remediations, inputs),
        decisions=(*status.decisions, *made)[-decisions.KEPT :],
        time_account=time_account(status, step_ms, remediations, now),
    )
    job = job.replace(status=status)
    return Outcome(
        job=job,
        events=tuple(filter(None, (*job_events(stored, status), relearning))),
        remediations=remediations,
        directive=effects.next_directive(
            job, remediations, choice.proposed, telemetry, inputs, now
        ),
        checkpoint_request=effects.checkpoint_request(job, remediations),
        proposed=choice.proposed,
        deletions=prunable(inputs.remediations, status, policy, now),
        diagnosis=diagnosis,
        decisions=made,
        relearning=bool(relearning),
    )


class Ingested(NamedTuple):
    steps: int
    """How many it has completed."""
    unsound: int
    contradictory: int
    """Records that were dropped with their steps, since the ranks disagreed."""


class JobEngine:
    """Call `snapshot`, `decide` and `commit` for each pass, and `ingest` at any time."""

    def __init__(self) -> None:
        self.store, self.recorder = TelemetryStore(), Recorder()
        self._attempt: int | None = None
        self._step_time: str | None = None
        self._step_time_shown: datetime | None = None

    def ingest(
        self, report: PodReport, anomalies: Sequence[NicAnomaly], host: Host, now: datetime
    ) -> Ingested:
        delivery, unsound = self.store.summed(Delivery(report, anomalies, host, now))
        steps = contradictory = 0
        self.recorder.record_delivery(delivery)
        unsound += self.store.add(delivery)
        for record in report.records:
            try:
                if joined := self.store.steps.add(record, host, now):
                    self.recorder.record_step(joined)
                    steps += 1
            except ValueError:
                contradictory += record.world_size
        return Ingested(steps, unsound, contradictory)

    def snapshot(self, inputs: JobInputs, now: datetime) -> Snapshot:
        if self._attempt not in (None, inputs.job.status.attempt):
            self.reset()
        self._attempt = inputs.job.status.attempt
        self.recorder.record_inputs(inputs, self.store, now)
        telemetry = self.store.view(inputs.job.pods, now)
        return Snapshot(inputs, telemetry, now, self._step_time_shown)

    def commit(self, snapshot: Snapshot, outcome: Outcome) -> None:
        status = outcome.job.status
        self.recorder.record_outcome(outcome.job, outcome.kept, outcome.decisions)
        if status.step_time != self._step_time:
            self._step_time, self._step_time_shown = status.step_time, snapshot.now
        has_lost_its_pods = status.is_requeued and snapshot.telemetry.ever_heard
        if outcome.relearning or status.phase.ended or has_lost_its_pods:
            self.reset()

    def reset(self) -> None:
        """Forgets all telemetry."""
        self.store, self._attempt = TelemetryStore(), None
        self.recorder.end_segment()
