"""Creates, follows and clears away the objects of a job's attempts."""

from datetime import datetime

from paceline import kube
from paceline.api.base import ATTEMPT_LABEL, Manifest
from paceline.api.job import JobPhase, TrainingJob, TrainingJobStatus
from paceline.controller import phases, render
from paceline.controller.cache import job_uid_of
from paceline.controller.cluster import Cluster
from paceline.kube import ApiError, Kind

_MORE_GRACE_S = 60


async def run_attempt(cluster: Cluster, job: TrainingJob, now: datetime) -> TrainingJobStatus:
    """Make the attempt that the stored status names exist, and return the status that follows."""
    if job.status.phase.ended:
        return job.status

    batch_job = None
    for body in cluster[kube.JOBS].of_job(job.metadata):
        if in_attempt(body, job):
            batch_job = body
        else:
            await _delete_attempt(cluster, body)

    if batch_job is None and job.status.phase is JobPhase.RUNNING:
        return phases.attempt_deleted(job, now)
    if batch_job is None and _earlier_pods_remain(cluster, job, now):
        return job.status
    if batch_job is None:
        try:
            # The Service comes first, so that no pod starts without a name to meet at.
            await _create(cluster, job, kube.SERVICES, render.service(job))
            created = await _create(cluster, job, kube.JOBS, _render_job(job))
            batch_job = cluster[kube.JOBS].put(created)
        except ApiError as error:
            if error.status in (400, 422):
                return phases.template_invalid(job, str(error), now)
            if error.status in (403, 409):
                return phases.create_refused(job, str(error), now)
            raise
    return phases.observe(job, batch_job, pods_of_attempt(cluster, job), now)


def in_attempt(body: Manifest, job: TrainingJob) -> bool:
    return bool(body["metadata"]["labels"].get(ATTEMPT_LABEL) == str(job.status.attempt))


def pods_of_attempt(cluster: Cluster, job: TrainingJob) -> list[Manifest]:
    return [pod for pod in cluster[kube.PODS].of_job(job.metadata) if in_attempt(pod, job)]


def _render_job(job: TrainingJob) -> Manifest:
    try:
        return render.indexed_job(job)
    except (AttributeError, TypeError):
        # The template has no schema, so this is the first code to trip over a misshapen one.
        raise ApiError(
            422, "env, volumeMounts and volumes must be lists of objects, and labels a map"
        ) from None


async def _create(cluster: Cluster, job: TrainingJob, kind: Kind, body: Manifest) -> Manifest:
    """Create the object, or find that this job already has. A namesake is never adopted."""
    try:
        return await cluster.api.create(kind, body)
    except ApiError as error:
        if error.status == 409:
            existing = await cluster.api.get(kind, job.metadata.namespace, body["metadata"]["name"])
            if existing and job_uid_of(existing) == job.metadata.uid:
                return existing
        raise


async def _delete_attempt(cluster: Cluster, batch_job: Manifest) -> None:
    metadata = batch_job["metadata"]
    await cluster.api.delete(kube.SERVICES, metadata["namespace"], metadata["name"])
    await cluster.delete(kube.JOBS, batch_job)


def _earlier_pods_remain(cluster: Cluster, job: TrainingJob, now: datetime) -> bool:
    """Two attempts would write to one checkpoint. But a pod on a lost node never goes."""
    stopped = (c.last_transition_time for c in job.status.conditions if c.type == "Running")
    waited_s = (now - next(stopped, now)).total_seconds()
    return any(
        not in_attempt(pod, job)
        and pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")
        and waited_s < pod["spec"].get("terminationGracePeriodSeconds", 0) + _MORE_GRACE_S
        for pod in cluster[kube.PODS].of_job(job.metadata)
    )
