"""Creates, follows, stops and clears away the objects of a job's attempts."""

import asyncio
import re
from collections.abc import Sequence
from datetime import datetime, timedelta

from paceline import kube
from paceline.api.base import Manifest
from paceline.api.job import CleanUp, JobPhase, TrainingJob, TrainingJobStatus
from paceline.controller.cache import job_uid_of
from paceline.controller.cluster import Cluster
from paceline.kube import ApiError, Kind
from paceline.workload import gangs, phases, render
from paceline.workload import pods as pod_facts
from paceline.workload.instrumentation import Instrumentation

_FIRST_CHECK, _LONGEST_BETWEEN_CHECKS = timedelta(seconds=1), timedelta(seconds=30)
_POD_NAME = re.compile('^pods "[^"]*" ')


class Attempts:
    """One job's. It acts only on the stored status, so no step is taken and then forgotten."""

    def __init__(self, cluster: Cluster, library: Instrumentation) -> None:
        self._cluster, self._refusals, self._library = cluster, _Refusals(cluster), library

    async def run(self, job: TrainingJob, now: datetime) -> TrainingJobStatus:
        """Make the attempt that the status names exist, and return the status that follows."""
        cluster, status = self._cluster, job.status
        batch_job, pods = await self._clear_earlier(job), cluster.pods_of(job)
        if status.phase.ended:
            await self._clean_up(job, batch_job, pods)
            return status
        if ordered := phases.by_order(job, batch_job is not None, now):
            return ordered

        if batch_job is None:
            if status.phase is JobPhase.RUNNING or phases.is_stopping(status):
                return phases.attempt_deleted(job, now)
            if held := phases.held_back(job, cluster.pods_of_any_attempt(job), now):
                return held
            try:
                batch_job = await self._start(job)
            except render.TemplateError as error:
                return phases.template_invalid(job, str(error), now)
            except ApiError as error:
                if error.status in (400, 422):
                    return phases.template_invalid(job, str(error), now)
                if error.status == 404 and job.spec.pod_group:
                    why = f"this cluster has no PodGroup of {_pod_groups(job).api_version}"
                    return phases.create_refused(status, why, now)
                if error.status in (403, 409):
                    return phases.create_refused(status, str(error), now)
                raise
        if phases.is_stopping(status):
            await self._stop(pods)

        pod = batch_job["spec"]["template"]["spec"]
        job = job.replace(status=self._library.with_state(job, pod, now))
        status = phases.observe(job, batch_job, pods, now)
        running = status.condition("Running")
        short = running and running.reason == "WaitingForPods" and len(pods) < job.pods
        refusal = await self._refusals.latest(job, batch_job, now) if short else None
        return phases.create_refused(status, refusal, now) if refusal else status

    async def _clear_earlier(self, job: TrainingJob) -> Manifest | None:
        """Returns the present attempt's Job."""
        present = None
        for batch_job in self._cluster[kube.JOBS].of_job(job.metadata):
            if batch_job["metadata"]["name"] == render.attempt_name(job):
                present = batch_job
            else:
                await self._delete(job, batch_job)
        return present

    async def _start(self, job: TrainingJob) -> Manifest:
        batch_job = render.indexed_job(job, self._library, self._cluster.disfavoured_nodes(job))
        # The Service comes first, so that no pod starts without a name to meet at.
        await self._create(job, kube.SERVICES, render.service(job))
        if group := render.pod_group(job, batch_job):
            await self._create(job, _pod_groups(job), group)
        return self._cluster[kube.JOBS].put(await self._create(job, kube.JOBS, batch_job))

    async def _create(self, job: TrainingJob, kind: Kind, body: Manifest) -> Manifest:
        """Create the object, or find that this job already has. A namesake is never adopted."""
        api = self._cluster.api
        try:
            return await api.create(kind, body)
        except ApiError as error:
            if error.status == 409:
                existing = await api.get(kind, job.metadata.namespace, body["metadata"]["name"])
                if existing and job_uid_of(existing) == job.metadata.uid:
                    return existing
            raise

    async def _stop(self, pods: Sequence[Manifest]) -> None:
        """A deadline in the past frees a pod's GPUs, sidecars and all, and keeps its logs."""

        async def stop(pod: Manifest) -> None:
            patch = {"metadata": {"uid": pod["metadata"]["uid"]}, "spec": {deadline: 1}}
            try:
                await self._cluster.patch(kube.PODS, pod, patch)
            except ApiError as error:
                if error.status != 404:
                    raise

        deadline = "activeDeadlineSeconds"
        live = filter(pod_facts.is_busy, pods)
        await asyncio.gather(*(stop(pod) for pod in live if pod["spec"].get(deadline) != 1))

    async def _clean_up(
        self, job: TrainingJob, batch_job: Manifest | None, pods: Sequence[Manifest]
    ) -> None:
        if batch_job is None:
            return
        if job.spec.clean_up is CleanUp.DELETE:
            await self._delete(job, batch_job)
            return
        await self._stop(pods)
        # Suspending the Job deletes the pods that have yet to end, so those with logs go first.
        placed = sum("nodeName" in pod["spec"] for pod in pods)
        outcomes = {c["type"] for c in batch_job.get("status", {}).get("conditions", ())}
        if placed >= job.pods or outcomes & {"Complete", "Failed"}:
            return
        if any(map(pod_facts.holds_node, pods)):
            return
        if gangs.queue_of(batch_job):  # Kueue would resume it
            await self._delete(job, batch_job)
        elif not batch_job["spec"].get("suspend"):
            await self._cluster.patch(kube.JOBS, batch_job, {"spec": {"suspend": True}})

    async def _delete(self, job: TrainingJob, batch_job: Manifest) -> None:
        metadata = batch_job["metadata"]
        for kind in kube.SERVICES, *([_pod_groups(job)] if job.spec.pod_group else []):
            await self._cluster.api.delete(kind, metadata["namespace"], metadata["name"])
        await self._cluster.delete(kube.JOBS, batch_job)


def _pod_groups(job: TrainingJob) -> Kind:
    assert job.spec.pod_group, "only such a job has any"
    return Kind(gangs.API_VERSIONS[job.spec.pod_group], "PodGroup", "podgroups")


class _Refusals:
    """Why a Job's pods are not being made. The Job controller says that only in Events."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._uid = cluster, ""
        self._since = self._due = cluster.now()
        self._message: str | None = None

    async def latest(self, job: TrainingJob, batch_job: Manifest, now: datetime) -> str | None:
        """Events are costly to list, so it lists them ever less often."""
        if (uid := batch_job["metadata"]["uid"]) != self._uid:
            known = any(c.reason == "CreateRefused" for c in job.status.conditions)
            self._uid, self._since, self._message = uid, now, None
            self._due = now if known else now + _FIRST_CHECK
        if now >= self._due:
            pause = min(max(_FIRST_CHECK, (now - self._since) / 4), _LONGEST_BETWEEN_CHECKS)
            self._message, self._due = await self._list(job, uid), now + pause
        return self._message

    async def _list(self, job: TrainingJob, uid: str) -> str | None:
        fields = f"involvedObject.uid={uid},reason=FailedCreate"
        each = self._cluster.api.each(kube.EVENTS, fields, job.metadata.namespace)
        events = [(event.get("lastTimestamp") or "", event["message"]) async for event in each]
        if not events:
            return None
        # Each try names another pod, which is no news.
        return _POD_NAME.sub("a pod ", max(events)[1].rpartition("Error creating: ")[2])
