"""Has an attempt's pods admitted together: by Kueue, by Volcano, or by the coscheduling plugin."""

from paceline.api.base import Manifest
from paceline.api.job import GangScheduler, TrainingJob

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
API_VERSIONS = {
    GangScheduler.VOLCANO: "scheduling.volcano.sh/v1beta1",
    GangScheduler.COSCHEDULING: "scheduling.x-k8s.io/v1alpha1",
}

_LABELS_FOR_KUEUE = (
    QUEUE_LABEL,
    "kueue.x-k8s.io/priority-class",
    "kueue.x-k8s.io/max-exec-time-seconds",
)
_VOLCANO_GROUP, _VOLCANO_QUEUE = "scheduling.k8s.io/group-name", "scheduling.volcano.sh/queue-name"
_COSCHEDULING_GROUP = "scheduling.x-k8s.io/pod-group"


def queue_labels(job: TrainingJob, template: Manifest) -> dict[str, str]:
    """For the Job. Kueue puts one that lacks them in its default queue, and skips its pods."""
    labels = job.metadata.labels | template["metadata"]["labels"]
    return {key: labels[key] for key in _LABELS_FOR_KUEUE if key in labels}


def queue_of(batch_job: Manifest) -> str | None:
    labels: dict[str, str] = batch_job["metadata"].get("labels", {})
    return labels.get(QUEUE_LABEL)


def join_pod_group(job: TrainingJob, template: Manifest, name: str) -> None:
    metadata = template["metadata"]
    if job.spec.pod_group is GangScheduler.VOLCANO:
        metadata["annotations"] = metadata.get("annotations", {}) | {_VOLCANO_GROUP: name}
        template["spec"].setdefault("schedulerName", "volcano")
    elif job.spec.pod_group:
        metadata["labels"][_COSCHEDULING_GROUP] = name


def pod_group_spec(job: TrainingJob, template: Manifest) -> Manifest:
    spec: Manifest = {"minMember": job.spec.nodes}
    if job.spec.pod_group is GangScheduler.VOLCANO:  # it reads these from the group alone
        annotations = job.metadata.annotations | template["metadata"]["annotations"]
        spec["queue"] = annotations.get(_VOLCANO_QUEUE)
        spec["priorityClassName"] = template["spec"].get("priorityClassName")
    return {key: value for key, value in spec.items() if value}
