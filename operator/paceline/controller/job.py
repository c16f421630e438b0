"""Brings one TrainingJob up to date. It is the only writer of everything that the job owns."""

import asyncio
import logging
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta

from paceline import kube
from paceline.api.base import Manifest, Metadata
from paceline.api.diagnosis import Health
from paceline.api.job import JobPhase, TrainingJob
from paceline.api.remediation import Remediation
from paceline.api.units import span
from paceline.controller import metrics
from paceline.controller.aggregators import Aggregators
from paceline.controller.attempts import Attempts
from paceline.controller.cluster import Cluster
from paceline.controller.cluster_state import ClusterStateReader
from paceline.controller.conditions import with_node_state, with_policy_state, with_template_state
from paceline.controller.tenancy import placement_of
from paceline.engine.events import remediation_event
from paceline.engine.job import JobEngine, Outcome, decide
from paceline.policy.inputs import JobInputs
from paceline.recording.archive import Archive
from paceline.telemetry.sources.base import Host
from paceline.telemetry.summary import has_news
from paceline.wire.channels import CHECKPOINT_ANNOTATION, DIRECTIVE_ANNOTATION
from paceline.wire.reports import NicAnomaly, PodReport
from paceline.workload import attached, pods, render
from paceline.workload.instrumentation import Instrumentation

log = logging.getLogger(__name__)

Roster = dict[str, tuple[str, Host]]
"""For each pod whose telemetry is wanted, by UID: its job's UID, and where it runs."""

_ARCHIVED_EVERY = timedelta(seconds=5)
_STEPS_SHOWN = 60
# No event announces that telemetry has stopped.
_IDLE_PASS_S, _RESTING_PASS_S = 2.0, 6.0


class JobReconciler:
    def __init__(
        self,
        cluster: Cluster,
        roster: Roster,
        aggregators: Aggregators,
        state: ClusterStateReader,
        archive: Archive,
        library: Instrumentation,
    ) -> None:
        self._cluster, self._aggregators, self._state = cluster, aggregators, state
        self._attempts, self._engine = Attempts(cluster, library), JobEngine()
        self._roster, self._enrolled = roster, Roster()
        self._archive, self._archiving, self._archived_at = archive, asyncio.Lock(), cluster.now()
        self._metadata: Metadata | None = None
        self._has_news = self._resting = False
        """A healthy job rests while it reports only signs of life."""

    def ingest(self, host: Host, report: PodReport, anomalies: Sequence[NicAnomaly]) -> bool:
        """Takes one pod's report, and says whether a pass is due."""
        ingested = self._engine.ingest(report, anomalies, host, self._cluster.now())
        if ingested.unsound or ingested.contradictory:
            metrics.DROPPED_RECORDS.labels("unsound").inc(ingested.unsound)
            metrics.DROPPED_RECORDS.labels("contradictory").inc(ingested.contradictory)
        self._has_news = self._has_news or bool(anomalies) or has_news(report)
        return bool(ingested.steps) or (self._resting and self._has_news)

    def recent_steps_ms(self) -> tuple[float, ...]:
        return self._engine.store.step_ms[-_STEPS_SHOWN:]

    async def recording(self, uid: str) -> Iterator[bytes]:
        """Its segments, up to now. Taking each one blocks."""
        await self._archive_recording(uid)
        return self._archive.read(uid)

    async def reconcile(self, body: Manifest) -> float | None:
        """Reads the engine's inputs, lets it decide, and writes its outcome."""
        cluster, now = self._cluster, self._cluster.now().replace(microsecond=0)
        stored = cluster.parsed(kube.TRAINING_JOBS, body)
        assert isinstance(stored, TrainingJob), "the worker skips an unreadable one"
        self._metadata, had_news = stored.metadata, self._has_news
        self._has_news = self._resting = False
        if stored.metadata.deletion_timestamp:
            return None
        job = await self._follow_pods(stored, now)
        first_pod = self._first_pod(job)
        bodies = {b["metadata"]["name"]: b for b in cluster[kube.REMEDIATIONS].of_job(job.metadata)}
        remediations, policy = cluster.remediations_of(job), cluster.policy_of(job)
        inputs = JobInputs(
            job=job,
            remediations=tuple(remediations),
            policy=policy,
            cluster=await self._state.read(job, policy, remediations, now),
            placement=placement_of(cluster, job, cluster.fabrics()),
            stored=stored.status,
            published=_annotations(first_pod).get(DIRECTIVE_ANNOTATION, ""),
            ticket=self._aggregators.ticket,
        )

        outcome = await self._decide(inputs, now)

        job, pace = outcome.job, outcome.diagnosis.pace
        if job.status != stored.status:
            await cluster.set_status(kube.TRAINING_JOBS, body, job.status.to_manifest())
        for event in outcome.events:
            await cluster.announce(kube.TRAINING_JOBS, job.metadata, event)
        for old, new in zip(remediations, outcome.remediations, strict=True):
            await self._store_transition(job, bodies[old.metadata.name], old, new)
        if first_pod and job.status.attempt == inputs.job.status.attempt:
            await self._publish(outcome, first_pod)
        if outcome.proposed:
            await self._propose(job, outcome.proposed, bodies)
        for spent in outcome.deletions:
            await cluster.delete(kube.REMEDIATIONS, bodies[spent.metadata.name])

        metrics.show_job(job, pace.step_ms if pace else None, outcome.remediations)
        if outcome.decisions or job.status.phase.ended or now - self._archived_at > _ARCHIVED_EVERY:
            await self._archive_recording(job.metadata.uid)
        if stored.status.phase.ended:
            return await self._expire(job, body)
        self._resting = job.status.health is Health.HEALTHY and not (had_news or self._has_news)
        return _RESTING_PASS_S if self._resting else _IDLE_PASS_S

    async def close(self) -> None:
        self._enrol({})
        if self._metadata:
            metrics.forget_job(self._metadata.namespace, self._metadata.name)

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
        if job.status.phase is JobPhase.RUNNING:
            trusted = job.status.condition("NodesTrusted")
            if not trusted or trusted.status == "False":
                nodes = {pod["spec"].get("nodeName") for pod in cluster.pods_of(job)}
                disfavoured = cluster.disfavoured_nodes(job)
                job = job.replace(status=with_node_state(job.status, nodes, disfavoured, now))

        self._enrol(
            {
                pod["metadata"]["uid"]: (
                    job.metadata.uid,
                    Host(pod["metadata"]["name"], pod["spec"]["nodeName"]),
                )
                for pod in (() if job.status.phase.ended else cluster.pods_of(job))
                if "nodeName" in pod["spec"]
            }
        )
        return job

    def _enrol(self, own: Roster) -> None:
        for uid, entry in self._enrolled.items():
            if self._roster.get(uid) == entry:  # another job may have been attached to it since
                del self._roster[uid]
        self._roster.update(own)
        self._enrolled = own

    def _first_pod(self, job: TrainingJob) -> Manifest | None:
        """That of rank 0, which passes directives on to the others."""
        own = () if job.status.phase.ended else self._cluster.pods_of(job)
        if not job.spec.attach:
            first = (pod for pod in own if pods.index(pod) == "0")
            return min(first, key=pods.is_leaving, default=None)  # a resumed Job may have two
        # Another owner's ranks may be in any order, so only they can say which is first.
        host = self._engine.store.steps.hosts.get(0)
        return next((pod for pod in own if host and pod["metadata"]["name"] == host.pod), None)

    async def _decide(self, inputs: JobInputs, now: datetime) -> Outcome:
        try:
            snapshot = self._engine.snapshot(inputs, now)
            # A large job takes seconds to judge or plan, which the others must not wait for.
            outcome = await asyncio.to_thread(decide, snapshot)
        except Exception:
            # Telemetry that trips a detector must not hold up the job's own life at every retry.
            self._engine.reset()
            raise
        self._engine.commit(snapshot, outcome)
        return outcome

    async def _expire(self, job: TrainingJob, body: Manifest) -> float | None:
        """An ended job needs another pass only when its TTL is due."""
        ttl, ended_at = job.spec.ttl_after_finished, job.status.completion_time
        if not (ttl and ended_at):
            return None
        if (left_s := (ended_at + span(ttl) - self._cluster.now()).total_seconds()) > 0:
            return left_s
        await self._cluster.delete(kube.TRAINING_JOBS, body)
        return 0

    async def _archive_recording(self, uid: str) -> None:
        async with self._archiving:
            self._archived_at, recorder = self._cluster.now(), self._engine.recorder
            try:
                whole = await asyncio.to_thread(self._archive.keep, uid, recorder.drain())
            except OSError as error:
                log.warning("A part of a recording is lost: %s", error)
                whole = False
            if not whole:
                recorder.end_segment()

    async def _store_transition(
        self, job: TrainingJob, body: Manifest, old: Remediation, new: Remediation
    ) -> None:
        if new.status is None or new.status == old.status:
            return
        await self._cluster.set_status(kube.REMEDIATIONS, body, new.status.to_manifest())
        if old.status is None or new.phase is not old.phase:
            metrics.TRANSITIONS.labels(new.spec.remedy, new.phase).inc()
        await self._cluster.announce(kube.TRAINING_JOBS, job.metadata, remediation_event(new))

    async def _publish(self, outcome: Outcome, pod: Manifest) -> None:
        cluster, job, request = self._cluster, outcome.job, outcome.checkpoint_request
        if outcome.directive:
            await cluster.annotate_pod(job, pod, DIRECTIVE_ANNOTATION, outcome.directive)
        if request != _annotations(pod).get(CHECKPOINT_ANNOTATION):
            await cluster.annotate_pod(job, pod, CHECKPOINT_ANNOTATION, request)

    async def _propose(
        self, job: TrainingJob, remediation: Remediation, taken: Mapping[str, Manifest]
    ) -> None:
        metadata = remediation.metadata.model_dump(include={"name", "namespace", "labels"})
        metadata["ownerReferences"] = [render.owner_reference(job)]
        number = remediation.number
        while metadata["name"] in taken:  # by one that this operator cannot read
            metadata["name"] = f"{job.metadata.name}-r{(number := number + 1)}"
        body = {"metadata": metadata, "spec": remediation.spec.to_manifest()}
        await self._cluster.create(kube.REMEDIATIONS, body)


def _annotations(pod: Manifest | None) -> Mapping[str, str]:
    return pod["metadata"].get("annotations", {}) if pod else {}
