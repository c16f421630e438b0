"""The phase of a job that Paceline runs, from what its attempt's pods are doing.

When one pod goes, the others are stopped but not deleted. Only then is it decided whose fault that
was: a lost node's peers usually exit before anything says that the node is lost.
"""

import zlib
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from paceline.api.base import Manifest
from paceline.api.job import JobPhase, TrainingJob, TrainingJobStatus
from paceline.api.units import in_words, span
from paceline.workload import instrumentation
from paceline.workload import pods as pod_facts
from paceline.workload.gangs import queue_of
from paceline.workload.render import attempt_name

_POD_FAILED, _DISRUPTED = "PodFailed", "Disrupted"
# Longer than the control plane takes to notice a silent node.
_MORE_GRACE = timedelta(seconds=60)
_REST_AFTER_REJECTION = timedelta(seconds=10)


def observe(
    job: TrainingJob, batch_job: Manifest, pods: Sequence[Manifest], now: datetime
) -> TrainingJobStatus:
    pods = [pod for pod in pods if not _was_suspended(pod, batch_job)]
    nodes, started = job.pods, sum(pod_facts.has_started(job, pod) for pod in pods)
    status = job.status.replace(ready=f"{started}/{nodes}")
    job = job.replace(status=status)
    if _is_suspended(batch_job):
        return _queued(job, batch_job, now)
    if is_stopping(status):
        return _after_stopping(job, batch_job, pods, now)
    if cause := next(_disruptions(batch_job, pods), None):
        return _stopping(_noted(status, "was disrupted", cause), _DISRUPTED, now)
    obstacles = (instrumentation.obstacle_in(job, pod, now) for pod in pods)
    if obstacle := next(filter(None, obstacles), None):
        status = _noted(status, "could not start", obstacle.cause)
        return _stopping(instrumentation.uninstrumented(status, obstacle, now), _DISRUPTED, now)
    if failures := [failure for pod in pods if (failure := pod_facts.failure(job, pod))]:
        # The others usually die of losing the first.
        return _stopping(_noted(status, "failed", min(failures)[1]), _POD_FAILED, now)

    done = {pod_facts.index(pod) for pod in pods if pod_facts.exit_code(job, pod) == 0}
    if len(done | _indexes(batch_job, "completedIndexes")) >= nodes:
        return status.ended(JobPhase.SUCCEEDED, "Succeeded", "Every pod has finished.", now)
    if status.phase is JobPhase.RUNNING:
        return status
    if started >= nodes:
        return status.started(nodes, now)
    return _starting(job, pods, now)


def by_order(job: TrainingJob, has_attempt: bool, now: datetime) -> TrainingJobStatus | None:
    """What the spec demands, whatever the pods do."""
    spec, status = job.spec, job.status
    if spec.suspend and status.phase is JobPhase.SUSPENDED and not has_attempt:
        return status
    if spec.suspend:
        status = _interrupted(status) if has_attempt else status
        status = status.replace(phase=JobPhase.SUSPENDED, start_time=None, resting_until=None)
        return status.waiting("Suspended", "No pod runs while spec.suspend is set.", now)
    if status.phase is JobPhase.SUSPENDED:
        message = f"Starting attempt {status.attempt}."
        return status.replace(phase=JobPhase.PENDING).waiting("Resumed", message, now)
    if spec.deadline and status.start_time and now - status.start_time >= span(spec.deadline):
        message = f"It has run for its deadline of {spec.deadline}."
        return status.ended(JobPhase.FAILED, "DeadlineExceeded", message, now)
    return None


def held_back(
    job: TrainingJob, earlier_pods: Sequence[Manifest], now: datetime
) -> TrainingJobStatus | None:
    """The status while the attempt may not start. Two at once would write to one checkpoint."""
    status = job.status
    if any(_may_yet_stop(pod, status.stopping_since or now, now) for pod in earlier_pods):
        return status.replace(stopping_since=status.stopping_since or now)
    return status if status.resting_until and now < status.resting_until else None


def is_stopping(status: TrainingJobStatus) -> bool:
    return _reason(status) in (_POD_FAILED, _DISRUPTED)


def attempt_deleted(job: TrainingJob, now: datetime) -> TrainingJobStatus:
    cause = f"its Job {attempt_name(job)} was deleted"
    return _restarted_for_free(_noted(job.status, "was disrupted", cause), now)


def template_invalid(job: TrainingJob, why: str, now: datetime) -> TrainingJobStatus:
    message = f"spec.template does not make a valid pod: {why}"
    return job.status.ended(JobPhase.FAILED, "InvalidTemplate", message, now)


def create_refused(status: TrainingJobStatus, why: str, now: datetime) -> TrainingJobStatus:
    if "cannot find RESTMapping" in why:  # its check of owners learns of new kinds late
        why = "the API server is not ready for TrainingJobs so soon after Paceline's install."
    return status.waiting("CreateRefused", f"Will keep trying: {why}", now)


def _queued(job: TrainingJob, batch_job: Manifest, now: datetime) -> TrainingJobStatus:
    """The attempt stays, since a new Job would be a new Workload: active, and last in line."""
    status, queue = job.status, queue_of(batch_job)
    has_run = status.phase is JobPhase.RUNNING or status.is_requeued
    if status.phase is JobPhase.RUNNING:
        status = _noted(status, "was stopped", "its Job was suspended")
        status = status.afresh().replace(phase=JobPhase.PENDING, start_time=None)
    until = f"Kueue's queue {queue} admits it" if queue else "it is resumed"
    why = f"Its Job {attempt_name(job)} is suspended until {until}."
    look = f"See why with: kubectl get workloads -n {job.metadata.namespace}"
    status = status.replace(starting_since=None, stopping_since=None)
    return status.waiting("Requeued" if has_run else "Queued", f"{why} {look}", now)


def _is_suspended(batch_job: Manifest) -> bool:
    """Until the Job controller says that it has resumed it, its pods are the earlier ones."""
    asked = batch_job.get("spec", {}).get("suspend")
    return bool(asked) or _suspension(batch_job).get("status") == "True"


def _was_suspended(pod: Manifest, batch_job: Manifest) -> bool:
    """Whether the pod is left over from before its Job was last resumed."""
    resumed_at = _suspension(batch_job).get("lastTransitionTime", "")
    return pod_facts.is_leaving(pod) and pod["metadata"].get("creationTimestamp", "") < resumed_at


def _suspension(batch_job: Manifest) -> Manifest:
    conditions = batch_job.get("status", {}).get("conditions", ())
    return next((each for each in conditions if each["type"] == "Suspended"), {})


def _starting(job: TrainingJob, pods: Sequence[Manifest], now: datetime) -> TrainingJobStatus:
    """A job that waits in a queue holds nothing, so its time runs only once a pod has a node."""
    since = job.status.starting_since or (now if any(map(pod_facts.holds_node, pods)) else None)
    status = job.status.replace(starting_since=since, stopping_since=None, resting_until=None)
    patience = span(job.spec.start_timeout)
    if since and now - since >= patience:
        # Two jobs that each held half of the nodes must not come back together.
        luck = zlib.crc32(f"{job.metadata.uid}/{status.attempt}".encode()) / 2**32
        rest = timedelta(seconds=round(patience.total_seconds() * (1 + luck) / 2))
        running = status.condition("Running")
        cause = f"only {status.ready} pods had started after {job.spec.start_timeout}"
        status = _interrupted(_noted(status, "timed out", cause)).replace(resting_until=now + rest)
        message = f"{status.last_failure} All are freed, and tried again in {in_words(rest)}."
        last_heard = f" It last said: {running.message}" if running else ""
        return status.waiting("StartTimedOut", message + last_heard, now)

    why = next(filter(None, map(pod_facts.hindrance, sorted(pods, key=pod_facts.rank_order))), None)
    return status.waiting("WaitingForPods", f"Waiting: {why}" if why else "Waiting for pods.", now)


def _after_stopping(
    job: TrainingJob, batch_job: Manifest, pods: Sequence[Manifest], now: datetime
) -> TrainingJobStatus:
    status, limit = job.status, job.spec.restart_limit
    if _reason(status) == _POD_FAILED and (cause := next(_disruptions(batch_job, pods), None)):
        status = _stopping(_noted(status, "was disrupted", cause), _DISRUPTED, now)
    if any(_may_yet_stop(pod, status.stopping_since or now, now) for pod in pods):
        return status
    if _reason(status) == _DISRUPTED:
        return _restarted_for_free(status, now)
    if stuck := next(filter(pod_facts.holds_node, pods), None):
        cause = f"{pod_facts.named(stuck)} does not stop, so its node is taken for lost"
        return _restarted_for_free(_noted(status, "was disrupted", cause), now)

    if status.restarts >= limit:
        message = f"{status.last_failure} The restart limit of {limit} is reached."
        return status.ended(JobPhase.FAILED, "RestartLimitReached", message, now)
    status = status.afresh().replace(restarts=status.restarts + 1)
    message = f"{status.last_failure} Restarting all pods ({status.restarts} of {limit})."
    return status.waiting("Restarting", message, now)


def _restarted_for_free(status: TrainingJobStatus, now: datetime) -> TrainingJobStatus:
    # A node that rejects every pod would otherwise be offered one after another.
    rest = None if status.phase is JobPhase.RUNNING else now + _REST_AFTER_REJECTION
    message = f"{status.last_failure} Restarting all pods, which does not count towards the limit."
    return _interrupted(status).replace(resting_until=rest).waiting("Restarting", message, now)


def _interrupted(status: TrainingJobStatus) -> TrainingJobStatus:
    return status.afresh().replace(interruptions=status.interruptions + 1)


def _stopping(status: TrainingJobStatus, reason: str, now: datetime) -> TrainingJobStatus:
    since = status.stopping_since if is_stopping(status) else now
    message = f"{status.last_failure} Stopping the other pods."
    return status.replace(stopping_since=since).waiting(reason, message, now)


def _noted(status: TrainingJobStatus, outcome: str, cause: str) -> TrainingJobStatus:
    return status.replace(last_failure=f"Attempt {status.attempt} {outcome}: {cause}.")


def _disruptions(batch_job: Manifest, pods: Sequence[Manifest]) -> Iterator[str]:
    yield from filter(None, map(pod_facts.disruption, pods))
    for index in sorted(_indexes(batch_job, "failedIndexes") - set(map(pod_facts.index, pods))):
        yield f"the pod with index {index} was deleted"


def _may_yet_stop(pod: Manifest, since: datetime, now: datetime) -> bool:
    """A pod on a lost node never does."""
    grace = timedelta(seconds=pod["spec"].get("terminationGracePeriodSeconds", 0))
    return pod_facts.holds_node(pod) and now - since < grace + _MORE_GRACE


def _indexes(batch_job: Manifest, field: str) -> set[str]:
    """A Job writes them as `1,3-5`."""
    runs = (run.split("-") for run in batch_job.get("status", {}).get(field, "").split(",") if run)
    return {str(index) for run in runs for index in range(int(run[0]), int(run[-1]) + 1)}


def _reason(status: TrainingJobStatus) -> str | None:
    return running.reason if (running := status.condition("Running")) else None
