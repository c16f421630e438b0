"""Reads a pod, whoever runs it."""

from paceline.api.base import Manifest
from paceline.api.job import TrainingJob

INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"

# Where JobSet, the Job controller, Kubeflow and Volcano count their pods, the coarsest first.
_INDEXES = (
    "jobset.sigs.k8s.io/job-index",
    INDEX_ANNOTATION,
    "training.kubeflow.org/replica-index",
    "volcano.sh/task-index",
)
_ROLES = (
    "training.kubeflow.org/replica-type",
    "training.kubeflow.org/job-role",
    "jobset.sigs.k8s.io/replicatedjob-name",
    "volcano.sh/task-spec",
)
_STARTING_UP = "ContainerCreating", "PodInitializing"
# A kubelet gives these for a pod that broke its own limits. Any other reason is the node's.
_OWN_DOING = "Evicted", "DeadlineExceeded"


def trainer(job: TrainingJob, pod_spec: Manifest) -> Manifest:
    """The container that trains: by default the template's first, whatever a webhook has added."""
    containers: list[Manifest] = pod_spec["containers"]
    written = job.spec.template["spec"]["containers"] if job.spec.template else containers
    name = job.spec.trainer_container or written[0]["name"]
    return next((c for c in containers if c["name"] == name), containers[0])


def trainer_status(job: TrainingJob, pod: Manifest) -> Manifest:
    name = trainer(job, pod["spec"])["name"]
    return next((c for c in _status(pod).get("containerStatuses", ()) if c["name"] == name), {})


def init_status(pod: Manifest, name: str) -> Manifest:
    return next((c for c in _status(pod).get("initContainerStatuses", ()) if c["name"] == name), {})


def exit_code(job: TrainingJob, pod: Manifest) -> int | None:
    """The trainer's, which decides the outcome whatever its sidecars do."""
    end = trainer_status(job, pod).get("state", {}).get("terminated")
    return end["exitCode"] if end else None


def has_started(job: TrainingJob, pod: Manifest) -> bool:
    return "running" in trainer_status(job, pod).get("state", {}) or exit_code(job, pod) == 0


def phase(pod: Manifest) -> str:
    return str(_status(pod).get("phase", "Pending"))


def has_ended(pod: Manifest) -> bool:
    return phase(pod) in ("Succeeded", "Failed")


def is_busy(pod: Manifest) -> bool:
    """Whether any of it runs, or is yet to."""
    states = [each.get("state", {}) for each in _status(pod).get("containerStatuses", ())]
    return not has_ended(pod) and not (states and all("terminated" in state for state in states))


def is_leaving(pod: Manifest) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def holds_node(pod: Manifest) -> bool:
    return "nodeName" in pod["spec"] and not has_ended(pod)


def index(pod: Manifest) -> str | None:
    """In its Indexed Job."""
    annotations: dict[str, str] = pod["metadata"].get("annotations", {})
    return annotations.get(INDEX_ANNOTATION)


def rank_order(pod: Manifest) -> tuple[bool, list[str], str]:
    """A sorting key. It is only a hint: each process reports its own rank."""
    marks = pod["metadata"].get("annotations", {}) | pod["metadata"].get("labels", {})
    leads = any(marks.get(role, "").lower() in ("master", "launcher") for role in _ROLES)
    return not leads, [marks.get(key, "").zfill(6) for key in _INDEXES], pod["metadata"]["name"]


def named(pod: Manifest) -> str:
    return f"pod {pod['metadata']['name']} on {pod['spec'].get('nodeName', 'no node')}"


def disruption(pod: Manifest) -> str | None:
    """What the cluster has done to it. Exiting with 0 when told to stop is no success."""
    if reason := _condition(pod, "DisruptionTarget", "True").get("reason"):
        return f"{named(pod)} was disrupted ({reason})"
    reason = _status(pod).get("reason")
    if phase(pod) == "Failed" and reason and reason not in _OWN_DOING:
        return f"{named(pod)} was stopped by its node ({reason})"
    return f"{named(pod)} was deleted" if is_leaving(pod) and phase(pod) != "Succeeded" else None


def failure(job: TrainingJob, pod: Manifest) -> tuple[str, str] | None:
    """When it failed, by its node's clock, and how."""
    status, code = _status(pod), exit_code(job, pod)
    if phase(pod) == "Failed" and (reason := status.get("reason")):
        why = str(status.get("message", reason)).rstrip(". ")
        return "", f"{named(pod)} was stopped ({reason}: {why})"
    if code is not None:
        return _exit(named(pod), trainer_status(job, pod)) if code else None
    if phase(pod) != "Failed":
        return None
    for container in status.get("initContainerStatuses", ()):
        if container.get("state", {}).get("terminated", {}).get("exitCode"):
            return _exit(f"container {container['name']} of {named(pod)}", container)
    return "", f"{named(pod)} failed"


def hindrance(pod: Manifest) -> str | None:
    """Why it is not starting, if that is more than time."""
    if unplaced := _condition(pod, "PodScheduled", "False"):
        why = unplaced.get("message") or unplaced.get("reason")
        return f"pod {pod['metadata']['name']} has no node: {why}"
    status = _status(pod)
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        if why := why_waiting(container):
            return f"{named(pod)} cannot start: {why}"
    return None


def why_waiting(container_status: Manifest) -> str | None:
    """Why a container is not starting, if that is more than time."""
    waiting = container_status.get("state", {}).get("waiting", {})
    if waiting.get("reason") in (None, *_STARTING_UP):
        return None
    return str(waiting.get("message", waiting["reason"]))


def _exit(who: str, container: Manifest) -> tuple[str, str]:
    end = container["state"]["terminated"]
    how = f"exited with code {end['exitCode']} ({end.get('reason', 'Error')})"
    return end.get("finishedAt") or "", f"{who} {how}"


def _condition(pod: Manifest, kind: str, status: str) -> Manifest:
    conditions = _status(pod).get("conditions", ())
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), {})


def _status(pod: Manifest) -> Manifest:
    status: Manifest = pod.get("status", {})
    return status
