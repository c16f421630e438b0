"""Brings one TrainingJob up to date. It is the only writer of everything that the job owns."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from paceline import kube
from paceline.api.base import Manifest
from paceline.api.job import TrainingJob, TrainingJobStatus
from paceline.api.policy import StragglerPolicySpec
from paceline.api.remediation import Remediation
from paceline.api.units import span
from paceline.controller import metrics
from paceline.controller.aggregators import Aggregators
from paceline.controller.attempts import Attempts
from paceline.controller.cluster import Cluster
from paceline.controller.cluster_state import ClusterStateReader
from paceline.controller.conditions import with_policy_state, with_template_state
from paceline.controller.tenancy import placement_of
from paceline.engine.accounting import time_account
from paceline.engine.effects import checkpoint_request, next_directive
from paceline.engine.events import job_events, remediation_event
from paceline.engine.job import Assessment
from paceline.engine.step_time import with_step_time
from paceline.policy.pruning import prunable
from paceline.recording.archive import Archive
from paceline.recording.inputs import Surroundings
from paceline.recording.recorder import Recorder
from paceline.telemetry.sources.steps import Host
from paceline.wire.channels import CHECKPOINT_ANNOTATION, DIRECTIVE_ANNOTATION
from paceline.wire.reports import NicAnomaly, PodReport
from paceline.workload import attached, pods, render
from paceline.workload.instrumentation import Instrumentation

log = logging.getLogger(__name__)

_ARCHIVED_EVERY = timedelta(seconds=5)
_STEPS_SHOWN = 60
# Silence is news too, and no event announces it.
_IDLE_PASS_S = 2.0


class JobReconciler:
    def __init__(
        self,
        cluster: Cluster,
        aggregators: Aggregators,
        lookout: ClusterStateReader,
        archive: Archive,
        library: Instrumentation,
    ) -> None:
        self._cluster, self._aggregators, self._lookout = cluster, aggregators, lookout
        self._attempts, self._attempt, self._recorder = Attempts(cluster, library), 0, Recorder()
        self.hosts: dict[str, Host] = {}
        """The present attempt's pods that have a node, by UID."""
        self._archive, self._archiving = archive, asyncio.Lock()
        self._archived_at = datetime.now(UTC)
        self._step_time_shown: datetime | None = None

    def hear(self, host: Host, report: PodReport, anomalies: Sequence[NicAnomaly]) -> bool:
        """Take one pod's report, and say whether it completed a pipeline's step."""
        completed, now = False, datetime.now(UTC)
        if unsound := self._recorder.hear_report(report, anomalies, host, now):
            metrics.DROPPED_RECORDS.labels("unsound").inc(unsound)
        for record in report.records:
            try:
                completed |= self._recorder.hear_record(record, host, now)
            except ValueError as error:
                log.debug("Dropped step %d from %s: %s", record.step, host.pod, error)
                metrics.DROPPED_RECORDS.labels("contradictory").inc(record.world_size)
        return completed

    def recent_steps_ms(self) -> tuple[float, ...]:
        timed = self._recorder.history.step_ms or self._recorder.gang.step_ms
        return timed[-_STEPS_SHOWN:]

    async def recording(self, uid: str) -> Iterator[bytes]:
        """Its segments, up to now. Taking each one blocks."""
        await self._archive_recording(uid)
        return self._archive.read(uid)

    async def reconcile(self, body: Manifest) -> float | None:
        """Returns the seconds until the next pass is due, if nothing calls for one sooner.

        Each write rests only on earlier ones, so the operator may die between any two.
        """
        cluster, now = self._cluster, datetime.now(UTC).replace(microsecond=0)
        stored = TrainingJob.model_validate(body)
        job = await self._follow_pods(stored, now)

        bodies = {b["metadata"]["name"]: b for b in cluster[kube.REMEDIATIONS].of_job(job.metadata)}
        remediations, policy = cluster.remediations_of(job), cluster.policy_of(job)
        circumstances = await self._lookout.circumstances(job, policy, remediations, now)
        surroundings = policy, placement_of(cluster, job, cluster.fabrics()), circumstances
        outcome = await self._assess(job, remediations, surroundings, now)

        step_ms, shown = outcome.step_ms, self._step_time_shown
        status = with_step_time(outcome.status, stored.status, step_ms, shown, now)
        account = time_account(status, step_ms, outcome.remediations, now)
        job = job.replace(status=status.replace(time_account=account))
        await self._store_status(body, stored.status, job, now)
        for old, new in zip(remediations, outcome.remediations, strict=True):
            await self._store_transition(job, bodies[old.metadata.name], old, new)
        await self._direct(job, outcome.all_remediations, now)
        if outcome.proposed:
            await self._propose(job, outcome.proposed)
        for spent in prunable(remediations, job.status, policy or StragglerPolicySpec(), now):
            await cluster.delete(kube.REMEDIATIONS, bodies[spent.metadata.name])
        metrics.show_job(job, step_ms, outcome.remediations)
        if outcome.decisions or status.phase.ended or now - self._archived_at > _ARCHIVED_EVERY:
            await self._archive_recording(job.metadata.uid)
        return await self._expire(job) if stored.status.phase.ended else _IDLE_PASS_S

    async def _follow_pods(self, job: TrainingJob, now: datetime) -> TrainingJob:
        cluster = self._cluster
        if not job.spec.attach:
            job = job.replace(status=await self._attempts.run(job, now))
        elif not job.status.phase.ended:
            obstacle = await cluster.attachments.obstacle(job)
            matching = cluster.attachments.cache(job).all()
            job = job.replace(
                status=attached.detached(job, *obstacle, now)
                if obstacle
                else attached.follow(job, matching, now)
            )
        if not job.status.phase.ended:
            job = job.replace(status=with_policy_state(job, cluster.policy(job.policy), now))
            if not job.spec.attach:
                job = job.replace(status=with_template_state(job, now))

        if job.status.attempt != self._attempt:
            self._attempt = job.status.attempt
            self._recorder.forget()
        self.hosts = {
            pod["metadata"]["uid"]: Host(pod["metadata"]["name"], pod["spec"]["nodeName"])
            for pod in (() if job.status.phase.ended else cluster.pods_of(job))
            if "nodeName" in pod["spec"]
        }
        return job

    async def _expire(self, job: TrainingJob) -> float | None:
        """An ended job needs no telemetry, and another pass only when its TTL is due."""
        self._recorder.forget()
        ttl, ended_at = job.spec.ttl_after_finished, job.status.completion_time
        if not (ttl and ended_at):
            return None
        if (left_s := (ended_at + span(ttl) - datetime.now(UTC)).total_seconds()) > 0:
            return left_s
        await self._cluster.delete(kube.TRAINING_JOBS, job.to_manifest())
        return 0

    async def _assess(
        self,
        job: TrainingJob,
        remediations: Sequence[Remediation],
        surroundings: Surroundings,
        now: datetime,
    ) -> Assessment:
        try:
            # A large job takes seconds to judge or plan, which the others must not wait for.
            turn = self._recorder.turn(job, remediations, surroundings, now)
            outcome = await asyncio.to_thread(turn)
        except Exception:
            # Telemetry that trips the detector must not hold up the job's own life at every retry.
            self._recorder.forget()
            raise
        self._recorder.conclude(outcome)
        return outcome

    async def _archive_recording(self, uid: str) -> None:
        async with self._archiving:
            self._archived_at = datetime.now(UTC)
            try:
                whole = await asyncio.to_thread(self._archive.keep, uid, self._recorder.drain())
            except OSError as error:
                log.warning("A part of a recording is lost: %s", error)
                whole = False
            if not whole:
                self._recorder.break_off()

    async def _store_status(
        self, body: Manifest, old: TrainingJobStatus, job: TrainingJob, now: datetime
    ) -> None:
        if job.status == old:
            return
        await self._cluster.set_status(kube.TRAINING_JOBS, body, job.status.to_manifest())
        if job.status.step_time != old.step_time:
            self._step_time_shown = now
        for event in job_events(old, job.status):
            await self._cluster.announce(job, event)

    async def _store_transition(
        self, job: TrainingJob, body: Manifest, old: Remediation, new: Remediation
    ) -> None:
        if new.status is None or new.status == old.status:
            return
        await self._cluster.set_status(kube.REMEDIATIONS, body, new.status.to_manifest())
        if old.status is None or new.phase is not old.phase:
            metrics.TRANSITIONS.labels(new.spec.remedy, new.phase).inc()
        await self._cluster.announce(job, remediation_event(new))

    async def _direct(
        self, job: TrainingJob, remediations: Sequence[Remediation], now: datetime
    ) -> None:
        if job.status.phase.ended:
            return
        cluster, window = self._cluster, self._recorder.history.window(now)
        for pod in cluster.pods_of(job):
            # Another owner's ranks may be in any order, so only they can say which is first.
            first = window and 0 in window.hosts and window.hosts[0].pod == pod["metadata"]["name"]
            if not (first if job.spec.attach else pods.index(pod) == "0"):
                continue
            annotations = pod["metadata"].get("annotations", {})
            published = annotations.get(DIRECTIVE_ANNOTATION, "")
            latest = window.steps[-1] if window else None
            ticket = self._aggregators.ticket
            if directive := next_directive(job, remediations, published, latest, ticket):
                await cluster.annotate_pod(job, pod, DIRECTIVE_ANNOTATION, directive.encode())
            request = checkpoint_request(job, remediations)
            if request != annotations.get(CHECKPOINT_ANNOTATION):
                await cluster.annotate_pod(job, pod, CHECKPOINT_ANNOTATION, request)

    async def _propose(self, job: TrainingJob, remediation: Remediation) -> None:
        metadata = remediation.metadata.model_dump(include={"name", "namespace", "labels"})
        metadata["ownerReferences"] = [render.owner_reference(job)]
        body = {"metadata": metadata, "spec": remediation.spec.to_manifest()}
        await self._cluster.create(kube.REMEDIATIONS, body)
