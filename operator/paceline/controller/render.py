"""The objects that make up one attempt of a job: an Indexed Job and a headless Service."""

import copy
from collections.abc import Sequence

from paceline.api.base import API_VERSION, ATTEMPT_LABEL, JOB_NAME_LABEL, JOB_UID_LABEL, Manifest
from paceline.api.job import TrainingJob
from paceline.wire import channels

RENDEZVOUS_PORT = 29500
INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"

_TELEMETRY_DIR = "/var/run/paceline/telemetry"
_DIRECTIVE_DIR = "/var/run/paceline/directive"
_DIRECTIVE_FILE = "directive.json"

_PROFILER = "NCCL_PROFILER_PLUGIN"
_INSPECTOR_SETTINGS = {
    "NCCL_INSPECTOR_ENABLE": "1",
    "NCCL_INSPECTOR_DUMP_DIR": _TELEMETRY_DIR,
    # With no interval the plugin writes nothing, and only verbose lines can time a Send.
    "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS": "1000000",
    "NCCL_INSPECTOR_DUMP_VERBOSE": "1",
}


def attempt_name(job: TrainingJob) -> str:
    return f"{job.metadata.name}-{job.status.attempt}"


def owner_reference(job: TrainingJob) -> Manifest:
    return {
        "apiVersion": API_VERSION,
        "kind": "TrainingJob",
        "name": job.metadata.name,
        "uid": job.metadata.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }


def service(job: TrainingJob) -> Manifest:
    spec = {
        "clusterIP": "None",
        # Ranks look each other up before any of them can be ready.
        "publishNotReadyAddresses": True,
        "selector": _labels(job),
        "ports": [{"name": "rendezvous", "port": RENDEZVOUS_PORT}],
    }
    return {"metadata": _metadata(job), "spec": spec}


def indexed_job(job: TrainingJob) -> Manifest:
    spec = {
        "completionMode": "Indexed",
        "completions": job.spec.nodes,
        "parallelism": job.spec.nodes,
        # A lone replacement pod could not rejoin the others, so any failure ends the attempt.
        "backoffLimit": 0,
        "template": _pod_template(job),
    }
    return {"metadata": _metadata(job), "spec": spec}


def trainer(job: TrainingJob, pod_spec: Manifest) -> Manifest:
    containers: list[Manifest] = pod_spec["containers"]
    return next((c for c in containers if c["name"] == job.spec.trainer_container), containers[0])


def has_own_profiler(job: TrainingJob) -> bool:
    """NCCL loads only one. Naming Inspector's own path again is no conflict."""
    plugin = job.spec.inspector.plugin if job.spec.inspector else None
    variables = trainer(job, job.spec.template["spec"]).get("env") or []
    return any(v.get("name") == _PROFILER and v.get("value") != plugin for v in variables)


def _labels(job: TrainingJob) -> dict[str, str]:
    return {
        JOB_NAME_LABEL: job.metadata.name,
        JOB_UID_LABEL: job.metadata.uid,
        ATTEMPT_LABEL: str(job.status.attempt),
    }


def _metadata(job: TrainingJob) -> Manifest:
    return {
        "name": attempt_name(job),
        "namespace": job.metadata.namespace,
        "labels": _labels(job),
        "ownerReferences": [owner_reference(job)],
    }


def _pod_template(job: TrainingJob) -> Manifest:
    template = copy.deepcopy(job.spec.template)
    metadata = template["metadata"] = template.get("metadata") or {}
    metadata["labels"] = {**(metadata.get("labels") or {}), **_labels(job)}

    pod = template["spec"]
    pod.update(restartPolicy="Never", subdomain=attempt_name(job))
    if pod.get("hostNetwork") and pod.get("dnsPolicy") in (None, "ClusterFirst"):
        pod["dnsPolicy"] = "ClusterFirstWithHostNet"

    if job.status.avoided_nodes:
        _keep_off(pod, job.status.avoided_nodes)

    # Paceline's variables come first so that the user's can refer to them, and yield to the user's.
    container = trainer(job, pod)
    own_env = container.get("env") or []
    taken = {variable.get("name") for variable in own_env}
    container["env"] = [v for v in _environment(job) if v["name"] not in taken] + own_env

    mounted = {
        mount.get("mountPath", "").rstrip("/") for mount in container.get("volumeMounts") or []
    }
    for path, volume in _volumes(job).items():
        if path not in mounted:
            mount = {"name": volume["name"], "mountPath": path}
            container["volumeMounts"] = [*(container.get("volumeMounts") or []), mount]
            pod["volumes"] = [*(pod.get("volumes") or []), volume]
    return template


def _keep_off(pod: Manifest, nodes: Sequence[str]) -> None:
    """Terms are alternatives, so each of the user's gets the demand."""
    part = pod
    for key in "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution":
        part[key] = part.get(key) or {}
        part = part[key]
    # A test of a field takes only one value.
    demands = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
    part["nodeSelectorTerms"] = [
        term | {"matchFields": [*(term.get("matchFields") or []), *demands]}
        for term in part.get("nodeSelectorTerms") or [{}]
    ]


def _environment(job: TrainingJob) -> list[Manifest]:
    """torchrun takes each of its options from a variable that starts with PET_."""
    name = attempt_name(job)
    values = {
        "MASTER_ADDR": f"{name}-0.{name}",
        "MASTER_PORT": RENDEZVOUS_PORT,
        "PET_MASTER_ADDR": f"{name}-0.{name}",
        "PET_MASTER_PORT": RENDEZVOUS_PORT,
        "PET_NNODES": job.spec.nodes,
        "PET_NPROC_PER_NODE": job.spec.processes_per_node,
        channels.JOB_UID_ENV: job.metadata.uid,
        channels.ATTEMPT_ENV: job.status.attempt,
        channels.TELEMETRY_DIR_ENV: _TELEMETRY_DIR,
        channels.DIRECTIVE_FILE_ENV: f"{_DIRECTIVE_DIR}/{_DIRECTIVE_FILE}",
    }
    if job.spec.inspector and not has_own_profiler(job):
        values |= {_PROFILER: job.spec.inspector.plugin, **_INSPECTOR_SETTINGS}
    return [
        {"name": "PET_NODE_RANK", "valueFrom": _annotation(INDEX_ANNOTATION)},
        *({"name": name, "value": str(value)} for name, value in values.items()),
    ]


def _volumes(job: TrainingJob) -> dict[str, Manifest]:
    orders = [
        {"path": _DIRECTIVE_FILE, **_annotation(channels.DIRECTIVE_ANNOTATION)},
        {"path": channels.CHECKPOINT_FILE, **_annotation(channels.CHECKPOINT_ANNOTATION)},
    ]
    return {
        # A full memory volume refuses writes. A full disk volume would get the pod evicted.
        _TELEMETRY_DIR: {
            "name": channels.TELEMETRY_VOLUME,
            "emptyDir": {
                "medium": "Memory",
                "sizeLimit": "128Mi" if job.spec.inspector else "16Mi",
            },
        },
        _DIRECTIVE_DIR: {"name": "paceline-directive", "downwardAPI": {"items": orders}},
        # The runtime's own 64 MiB is too little for NCCL and for data loaders.
        "/dev/shm": {"name": "paceline-shm", "emptyDir": {"medium": "Memory"}},
    }


def _annotation(key: str) -> Manifest:
    return {"fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}
