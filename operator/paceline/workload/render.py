"""The objects that make up one attempt of a job: an Indexed Job, a Service, maybe a PodGroup."""

from collections.abc import Collection, Sequence

from paceline.api.base import (
    API_VERSION,
    ATTEMPT_LABEL,
    JOB_NAME_LABEL,
    JOB_UID_LABEL,
    Manifest,
    without_nulls,
)
from paceline.api.job import TrainingJob
from paceline.wire import channels
from paceline.workload import gangs, wiring
from paceline.workload.instrumentation import Instrumentation, inject
from paceline.workload.pods import INDEX_ANNOTATION, trainer

OWN_PROFILER = f"The template sets {wiring.PROFILER_ENV} itself, so Inspector is left off."

_AS_THE_CHART = Instrumentation()
_FIRST_PORT, _PORTS = 29500, 100
# The runtime's own 64 MiB is too little for NCCL and for data loaders.
_SHARED_MEMORY = {"/dev/shm": {"name": "paceline-shm", "emptyDir": {"medium": "Memory"}}}


class TemplateError(ValueError):
    pass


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
        "ports": [{"name": "rendezvous", "port": _rendezvous_port(job)}],
    }
    return {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(job), "spec": spec}


def indexed_job(
    job: TrainingJob, library: Instrumentation = _AS_THE_CHART, disfavoured: Collection[str] = ()
) -> Manifest:
    """Raises TemplateError. The template has no schema, so this is the first to trip over one."""
    try:
        template = _pod_template(job, library)
        if disfavoured:
            _prefer_others(template["spec"], disfavoured)
    except (AttributeError, TypeError):
        raise TemplateError(
            "env, volumeMounts and volumes must be lists of objects, and labels and affinity maps"
        ) from None
    spec = {
        "completionMode": "Indexed",
        "completions": job.spec.nodes,
        "parallelism": job.spec.nodes,
        # A lone replacement could not rejoin the others. And a limit on the whole Job would have
        # them deleted, with their logs and all sign of what happened to them.
        "backoffLimitPerIndex": 0,
        "template": template,
    }
    metadata = _metadata(job)
    metadata["labels"] |= gangs.queue_labels(job, template)
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def pod_group(job: TrainingJob, batch_job: Manifest) -> Manifest | None:
    if not job.spec.pod_group:
        return None
    kind = {"apiVersion": gangs.API_VERSIONS[job.spec.pod_group], "kind": "PodGroup"}
    spec = gangs.pod_group_spec(job, batch_job["spec"]["template"])
    return kind | {"metadata": _metadata(job), "spec": spec}


def has_own_profiler(job: TrainingJob) -> bool:
    container = trainer(job, _template(job)["spec"])
    return bool(job.spec.plugin and wiring.has_own_profiler(container, job.spec.plugin))


def overrides(job: TrainingJob) -> str | None:
    """A warning, if the template sets variables that Paceline would have set otherwise."""
    container = trainer(job, _template(job)["spec"])
    ours = {variable["name"]: variable for variable in _environment(job, container)}
    clashes = (v["name"] for v in container.get("env") or [] if ours.get(v.get("name"), v) != v)
    if not (names := list(dict.fromkeys(clashes))):
        return None
    return f"The template's own {', '.join(names)} will stand in place of Paceline's."


def _template(job: TrainingJob) -> Manifest:
    assert job.spec.template is not None, "an attached job has no objects of its own"
    return job.spec.template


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


def _rendezvous_port(job: TrainingJob) -> int:
    """On the host's network, a pod of an earlier attempt would find this one at its old address."""
    on_host = _template(job)["spec"].get("hostNetwork")
    return _FIRST_PORT + ((job.status.attempt - 1) % _PORTS if on_host else 0)


def _pod_template(job: TrainingJob, library: Instrumentation) -> Manifest:
    # Left in, `cpu:` with no value would be a limit of zero.
    template: Manifest = without_nulls(_template(job))
    metadata = template.setdefault("metadata", {})
    metadata["labels"] = metadata.get("labels", {}) | _labels(job)
    gangs.join_pod_group(job, template, attempt_name(job))

    pod = template["spec"]
    pod.update(restartPolicy="Never", subdomain=attempt_name(job))
    if pod.get("hostNetwork") and pod.get("dnsPolicy") in (None, "ClusterFirst"):
        pod["dnsPolicy"] = "ClusterFirstWithHostNet"
    if job.status.avoided_nodes:
        _keep_off(pod, job.status.avoided_nodes)

    container, volumes = trainer(job, pod), wiring.volumes(job.spec.plugin) | _SHARED_MEMORY
    wiring.wire(pod, container, _environment(job, container), volumes)
    if library.applies_to(job):
        inject(pod, container, library.image)
    return template


def _keep_off(pod: Manifest, nodes: Sequence[str]) -> None:
    """Terms are alternatives, so each of the user's gets the demand."""
    part = _node_affinity(pod).setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
    demands = _not_on(nodes)
    part["nodeSelectorTerms"] = [
        term | {"matchFields": [*term.get("matchFields", ()), *demands]}
        for term in part.get("nodeSelectorTerms") or [{}]
    ]


def _prefer_others(pod: Manifest, nodes: Collection[str]) -> None:
    """A job that fits nowhere else still runs."""
    wishes = _node_affinity(pod).setdefault("preferredDuringSchedulingIgnoredDuringExecution", [])
    wishes.append({"weight": 100, "preference": {"matchFields": _not_on(nodes)}})


def _node_affinity(pod: Manifest) -> Manifest:
    part: Manifest = pod.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    return part


def _not_on(nodes: Collection[str]) -> list[Manifest]:
    # A test of a field takes only one value.
    return [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]


def _environment(job: TrainingJob, container: Manifest) -> list[Manifest]:
    """torchrun takes each of its options from a variable that starts with PET_.

    RANK and WORLD_SIZE count pods, as scripts written for a PyTorchJob expect. torchrun sets both
    anew for the processes that it starts.
    """
    name, port = attempt_name(job), _rendezvous_port(job)
    values = {
        "MASTER_ADDR": f"{name}-0.{name}",
        "MASTER_PORT": port,
        "WORLD_SIZE": job.spec.nodes,
        "PET_MASTER_ADDR": f"{name}-0.{name}",
        "PET_MASTER_PORT": port,
        "PET_NNODES": job.spec.nodes,
        "PET_NPROC_PER_NODE": job.spec.processes_per_node,
        channels.JOB_UID_ENV: job.metadata.uid,
        channels.ATTEMPT_ENV: job.status.attempt,
    }
    if job.spec.max_activations:
        values[channels.MAX_ACTIVATIONS_ENV] = job.spec.max_activations
    return [
        {"name": "RANK", "valueFrom": wiring.annotation(INDEX_ANNOTATION)},
        {"name": "PET_NODE_RANK", "valueFrom": wiring.annotation(INDEX_ANNOTATION)},
        *wiring.as_variables(values),
        *wiring.variables(container, job.spec.plugin),
    ]
