"""The phase of a job whose pods something else runs.

It never fails: only the pods' owner knows whether it will start them again.
"""

import hashlib
from collections.abc import Sequence
from datetime import datetime

from paceline.api.attachment import Attachment
from paceline.api.base import Manifest
from paceline.api.job import JobPhase, TrainingJob, TrainingJobStatus
from paceline.wire.channels import TELEMETRY_VOLUME
from paceline.workload import pods as pod_facts


def members(pods: Sequence[Manifest]) -> list[Manifest]:
    return [pod for pod in pods if not pod_facts.has_ended(pod) and not pod_facts.is_leaving(pod)]


def follow(job: TrainingJob, pods: Sequence[Manifest], now: datetime) -> TrainingJobStatus:
    status, gang = job.status, members(pods)
    outcomes = [pod_facts.phase(pod) for pod in pods if not pod_facts.is_leaving(pod)]
    present = Attachment(
        pods=len(gang), finished=outcomes.count("Succeeded"), fingerprint=_fingerprint(job, gang)
    )
    if began := status.attachment:
        if present.finished > began.finished and "Failed" not in outcomes:
            done = "Every pod has finished."
            return status if gang else status.ended(JobPhase.SUCCEEDED, "Succeeded", done, now)
        if present.fingerprint == began.fingerprint:
            return status
        message = f"The pods of attempt {status.attempt} have changed or restarted."
        status = status.afresh().replace(restarts=status.restarts + 1)
        return status.waiting("Restarting", message, now)

    started = sum(pod_facts.has_started(job, pod) for pod in gang)
    wanted = max(len(gang), job.spec.nodes or 0)
    status = _with_attachment_state(job, gang, now).replace(ready=f"{started}/{wanted}")
    if started and started == wanted:
        return status.replace(attachment=present).started(wanted, now)
    return status.waiting("WaitingForPods", "Waiting for its owner to start the pods.", now)


def detached(job: TrainingJob, reason: str, message: str, now: datetime) -> TrainingJobStatus:
    status = job.status
    if status.attachment:
        status = status.afresh().replace(interruptions=status.interruptions + 1)
    status = status.replace(phase=JobPhase.PENDING, ready=None)
    status = status.waiting("NotAttached", "It watches no pods.", now)
    return status.with_condition("Attached", False, reason, message, now)


def _with_attachment_state(
    job: TrainingJob, gang: Sequence[Manifest], now: datetime
) -> TrainingJobStatus:
    assert job.spec.attach
    reason, message = "Attached", f"Watching the pods that match {job.spec.attach.selector}."
    if not gang:
        reason, message = "NoPods", f"No pod that is to run matches {job.spec.attach.selector}."
    elif bare := next((pod for pod in gang if not _is_wired(pod)), None):
        reason = "NoTelemetryVolume"
        message = (
            f"Pod {bare['metadata']['name']} has no volume {TELEMETRY_VOLUME}, so its steps cannot "
            "be seen. `paceline attach` prints the patch that adds it at the next start."
        )
    return job.status.with_condition("Attached", reason == "Attached", reason, message, now)


def _is_wired(pod: Manifest) -> bool:
    return any(volume["name"] == TELEMETRY_VOLUME for volume in pod["spec"].get("volumes", ()))


def _fingerprint(job: TrainingJob, gang: Sequence[Manifest]) -> str:
    lives = sorted(
        (pod["metadata"]["uid"], pod_facts.trainer_status(job, pod).get("restartCount", 0))
        for pod in gang
    )
    return hashlib.sha256(repr(lives).encode()).hexdigest()[:16]
