"""A job's phase, from what its attempt's Job and pods are doing."""

from collections.abc import Sequence
from datetime import datetime

from paceline.api.base import Manifest, with_condition
from paceline.api.job import JobPhase, TrainingJob, TrainingJobStatus
from paceline.controller.render import attempt_name, trainer


def observe(
    job: TrainingJob, batch_job: Manifest, pods: Sequence[Manifest], now: datetime
) -> TrainingJobStatus:
    progress, nodes = batch_job.get("status", {}), job.spec.nodes
    ready = progress.get("ready", 0)
    status = job.status.replace(ready=f"{ready}/{nodes}")
    outcomes = {c["type"] for c in progress.get("conditions", []) if c["status"] == "True"}

    if "Complete" in outcomes:
        return _finished(status, JobPhase.SUCCEEDED, "Succeeded", "Every pod has finished.", now)
    # The Job says FailureTarget at once, and Failed when all its pods have stopped. The cause is
    # read early, while the culprit stands out; the next attempt waits, so that two never overlap.
    if outcomes & {"FailureTarget", "Failed"}:
        if not _failure_noted(status):
            status = _note_failure(status, _first_failure(job, pods))
        return _after_failure(job.replace(status=status), now) if "Failed" in outcomes else status
    if status.phase is JobPhase.RUNNING:
        return status
    if ready + progress.get("succeeded", 0) >= nodes:
        status = status.replace(phase=JobPhase.RUNNING, start_time=status.start_time or now)
        message = f"All {nodes} pods of attempt {status.attempt} have started."
        return _running(status, True, "Started", message, now)
    message = f"Waiting for the pods. If this lasts, see: kubectl describe job {attempt_name(job)}"
    return _running(status, False, "WaitingForPods", message, now)


def attempt_deleted(job: TrainingJob, now: datetime) -> TrainingJobStatus:
    status = _note_failure(job.status, f"its Job {attempt_name(job)} was deleted")
    return _after_failure(job.replace(status=status), now)


def template_invalid(job: TrainingJob, why: str, now: datetime) -> TrainingJobStatus:
    message = f"spec.template does not make a valid pod: {why}"
    return _finished(job.status, JobPhase.FAILED, "InvalidTemplate", message, now)


def create_refused(job: TrainingJob, why: str, now: datetime) -> TrainingJobStatus:
    return _running(job.status, False, "CreateRefused", f"Will keep trying: {why}", now)


def _after_failure(job: TrainingJob, now: datetime) -> TrainingJobStatus:
    status, limit = job.status, job.spec.restart_limit
    if status.restarts >= limit:
        message = f"{status.last_failure} The restart limit of {limit} is reached."
        return _finished(status, JobPhase.FAILED, "RestartLimitReached", message, now)

    restarted = status.afresh().replace(restarts=status.restarts + 1)
    message = f"{status.last_failure} Restarting all pods ({restarted.restarts} of {limit})."
    return _running(restarted, False, "Restarting", message, now)


def _note_failure(status: TrainingJobStatus, cause: str) -> TrainingJobStatus:
    return status.replace(last_failure=f"Attempt {status.attempt} failed: {cause}.")


def _failure_noted(status: TrainingJobStatus) -> bool:
    return (status.last_failure or "").startswith(f"Attempt {status.attempt} ")


def _first_failure(job: TrainingJob, pods: Sequence[Manifest]) -> str:
    """The pod that went first. The others usually die of losing it."""
    causes = []
    for pod in pods:
        metadata, status = pod["metadata"], pod.get("status", {})
        who = f"pod {metadata['name']} on {pod['spec'].get('nodeName', 'no node')}"
        containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
        for container in containers:
            end = container.get("state", {}).get("terminated")
            if end and end["exitCode"] and "deletionTimestamp" not in metadata:
                is_trainer = container["name"] == trainer(job, pod["spec"])["name"]
                what = who if is_trainer else f"container {container['name']} of {who}"
                how = f"exited with code {end['exitCode']} ({end.get('reason', 'Error')})"
                causes.append((end.get("finishedAt") or "", f"{what} {how}"))
        if status.get("phase") == "Failed" and status.get("reason"):
            causes.append(("", f"{who} was stopped ({status['reason']})"))
    return min(causes)[1] if causes else "a pod was deleted or evicted"


def _running(
    status: TrainingJobStatus, running: bool, reason: str, message: str, now: datetime
) -> TrainingJobStatus:
    conditions = with_condition(
        status.conditions, "Running", running, reason=reason, message=message, now=now
    )
    return status.replace(conditions=conditions)


def _finished(
    status: TrainingJobStatus, phase: JobPhase, reason: str, message: str, now: datetime
) -> TrainingJobStatus:
    status = _running(status, False, phase.value, "The job has ended.", now)
    conditions = with_condition(
        status.conditions, phase.value, True, reason=reason, message=message, now=now
    )
    return status.replace(phase=phase, completion_time=now, conditions=conditions)
