"""Brings one TrainingJob up to date. It is the only writer of everything that the job owns."""

import asyncio
import logging
from collections.abc import Sequence
from datetime import UTC, datetime

from paceline import kube
from paceline.actuators.directive import next_directive
from paceline.api.base import ATTEMPT_LABEL, Manifest, with_condition
from paceline.api.job import TrainingJob, TrainingJobStatus
from paceline.api.remediation import Remediation
from paceline.controller import metrics, render
from paceline.controller.aggregators import Aggregators
from paceline.controller.attempts import pods_of_attempt, run_attempt
from paceline.controller.cluster import Cluster
from paceline.controller.step_time import with_step_time
from paceline.controller.tenancy import placement_of
from paceline.policy.assessment import assess
from paceline.policy.story import job_notices, remediation_notice
from paceline.telemetry.gang import GangHistory
from paceline.telemetry.history import History, Host, Window
from paceline.wire.channels import DIRECTIVE_ANNOTATION
from paceline.wire.reports import PodReport, Symptom

log = logging.getLogger(__name__)


class Reconciler:
    def __init__(self, cluster: Cluster, aggregators: Aggregators) -> None:
        self._cluster, self._aggregators = cluster, aggregators
        self._attempt = 0
        self._history, self._gang = History(), GangHistory()
        self._step_time_shown: datetime | None = None

    def hear(self, pod: Manifest, report: PodReport, symptoms: Sequence[Symptom]) -> bool:
        """Take one pod's report, and say whether it completed a pipeline's step."""
        if pod["metadata"]["labels"].get(ATTEMPT_LABEL) != str(self._attempt):
            metrics.DROPPED_RECORDS.labels("other_attempt").inc(len(report.records))
            return False
        host, completed = Host(pod["metadata"]["name"], pod["spec"]["nodeName"]), False
        if unsound := self._gang.add(report, symptoms, host, datetime.now(UTC)):
            metrics.DROPPED_RECORDS.labels("unsound").inc(unsound)
        for record in report.records:
            try:
                completed |= self._history.add(record, host, datetime.now(UTC))
            except ValueError as error:
                log.debug("Dropped step %d from %s: %s", record.step, host.pod, error)
                metrics.DROPPED_RECORDS.labels("contradictory").inc(record.world_size)
        return completed

    async def reconcile(self, body: Manifest) -> None:
        """Each write rests only on earlier ones, so the operator may die between any two."""
        cluster, now = self._cluster, datetime.now(UTC).replace(microsecond=0)
        stored = TrainingJob.model_validate(body)
        policy = cluster.policy(stored.spec.policy)
        status = await run_attempt(cluster, stored, now)
        if not status.phase.ended:
            status = _with_policy_state(status, stored.spec.policy, policy is not None, now)
            status = _with_inspector_state(status, stored, now)
        if status.attempt != self._attempt:
            self._attempt, self._history, self._gang = status.attempt, History(), GangHistory()

        job, window = stored.replace(status=status), self._history.window(now)
        bodies = cluster[kube.REMEDIATIONS].of_job(job.metadata)
        remediations = [Remediation.model_validate(remediation) for remediation in bodies]
        gang = self._gang.window(job.spec.nodes, now)
        placement = placement_of(cluster, job, cluster.fabrics())
        try:
            # A large job takes seconds to judge or plan, which the others must not wait for.
            outcome = await asyncio.to_thread(
                assess, job, window, policy, remediations, now, gang, placement
            )
        except Exception:
            # Telemetry that trips the detector must not hold up the job's own life at every retry.
            self._history, self._gang = History(), GangHistory()
            raise

        shown = self._step_time_shown
        status = with_step_time(outcome.status, stored.status, outcome.step_ms, shown, now)
        job = job.replace(status=status)
        await self._store_status(body, stored.status, job, now)
        for stored_body, old, new in zip(bodies, remediations, outcome.remediations, strict=True):
            await self._store_transition(job, stored_body, old, new)
        await self._direct(job, outcome.all_remediations, window)
        if outcome.proposed:
            await self._propose(job, outcome.proposed)
        metrics.show_job(job, outcome.step_ms)

    async def _store_status(
        self, body: Manifest, old: TrainingJobStatus, job: TrainingJob, now: datetime
    ) -> None:
        if job.status == old:
            return
        await self._cluster.set_status(kube.TRAINING_JOBS, body, job.status.to_manifest())
        if job.status.step_time != old.step_time:
            self._step_time_shown = now
        for notice in job_notices(old, job.status):
            await self._cluster.announce(job, notice)

    async def _store_transition(
        self, job: TrainingJob, body: Manifest, old: Remediation, new: Remediation
    ) -> None:
        if new.status is None or new.status == old.status:
            return
        await self._cluster.set_status(kube.REMEDIATIONS, body, new.status.to_manifest())
        if old.status is None or new.phase is not old.phase:
            metrics.TRANSITIONS.labels(new.spec.remedy, new.phase).inc()
        await self._cluster.announce(job, remediation_notice(new))

    async def _direct(
        self, job: TrainingJob, remediations: Sequence[Remediation], window: Window | None
    ) -> None:
        if job.status.phase.ended:
            return
        for pod in pods_of_attempt(self._cluster, job):
            annotations = pod["metadata"].get("annotations", {})
            if annotations.get(render.INDEX_ANNOTATION) != "0":
                continue
            published = annotations.get(DIRECTIVE_ANNOTATION, "")
            latest = window.steps[-1] if window else None
            ticket = self._aggregators.ticket
            if directive := next_directive(job, remediations, published, latest, ticket):
                await self._cluster.annotate(
                    kube.PODS, pod, DIRECTIVE_ANNOTATION, directive.encode()
                )

    async def _propose(self, job: TrainingJob, remediation: Remediation) -> None:
        metadata = remediation.metadata.model_dump(include={"name", "namespace", "labels"})
        metadata["ownerReferences"] = [render.owner_reference(job)]
        body = {"metadata": metadata, "spec": remediation.spec.to_manifest()}
        await self._cluster.create(kube.REMEDIATIONS, body)


def _with_policy_state(
    status: TrainingJobStatus, name: str, found: bool, now: datetime
) -> TrainingJobStatus:
    reason, message = "Found", f"Following StragglerPolicy {name}."
    if not found:
        reason, message = (
            "PolicyMissing",
            f"There is no StragglerPolicy {name}; no remedy will start.",
        )
    conditions = with_condition(
        status.conditions, "PolicyFound", found, reason=reason, message=message, now=now
    )
    return status.replace(conditions=conditions)


def _with_inspector_state(
    status: TrainingJobStatus, job: TrainingJob, now: datetime
) -> TrainingJobStatus:
    if not job.spec.inspector:
        return status
    reason, message = "Configured", f"NCCL is told to load {job.spec.inspector.plugin}."
    if taken := render.has_own_profiler(job):
        reason = "OtherProfiler"
        message = "The template sets NCCL_PROFILER_PLUGIN itself, so Inspector is left off."
    conditions = with_condition(
        status.conditions, "InspectorOn", not taken, reason=reason, message=message, now=now
    )
    return status.replace(conditions=conditions)
