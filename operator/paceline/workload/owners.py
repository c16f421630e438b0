"""The kinds of job that Paceline can attach to: how each labels its pods, and how it is wired."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from paceline.api.base import API_VERSION, GROUP, Manifest
from paceline.api.job import MAX_NAME_LENGTH
from paceline.workload import wiring
from paceline.workload.instrumentation import NO_COMMAND, inject

Path = tuple[str | int, ...]

_JOBSET = "jobset.sigs.k8s.io"
_TRAINER_NAMES = "pytorch", "node", "trainer", "workload"
_TRAIN_JOB_PART = "node"
"""The name of both the replicated job and the container that train, in a TrainJob."""
_ATTACH_LABEL = f"{GROUP}/attach"
"""For the pods of a job whose name is not known until it is created."""


@dataclass(frozen=True)
class Role:
    """Pods that are made from one template."""

    name: str
    pods: int
    path: Path
    """To the pod spec."""
    is_rank: bool = True


@dataclass(frozen=True)
class OwnerKind:
    api_version: str
    kind: str
    plural: str
    aliases: tuple[str, ...]
    name_label: str
    role_label: str
    roles: Callable[[Manifest], Iterator[Role]]
    """Takes the spec. A TrainJob's has its runtime's `mlPolicy` added."""


def _replica_types(spec: Manifest) -> Iterator[Role]:
    for name, replicas in spec["pytorchReplicaSpecs"].items():
        path = "pytorchReplicaSpecs", name, "template", "spec"
        yield Role(name.lower(), _count(replicas, "replicas", 1), path)


def _mpi_replica_types(spec: Manifest) -> Iterator[Role]:
    for name, replicas in spec["mpiReplicaSpecs"].items():
        path = "mpiReplicaSpecs", name, "template", "spec"
        is_rank = name != "Launcher" or bool(spec.get("runLauncherAsWorker"))
        yield Role(name.lower(), _count(replicas, "replicas", 1), path, is_rank)


def _replicated_jobs(spec: Manifest) -> Iterator[Role]:
    for number, each in enumerate(spec["replicatedJobs"]):
        pods = _count(each, "replicas", 1) * _count(each["template"]["spec"], "parallelism", 1)
        path = "replicatedJobs", number, "template", "spec", "template", "spec"
        yield Role(each["name"], pods, path)


def _tasks(spec: Manifest) -> Iterator[Role]:
    for number, task in enumerate(spec["tasks"]):
        path = "tasks", number, "template", "spec"
        yield Role(task.get("name", f"default{number}"), _count(task, "replicas", 1), path)


def _train_job_nodes(spec: Manifest) -> Iterator[Role]:
    """Its template is in its runtime, as is the number of nodes unless it gives one."""
    policy = spec["mlPolicy"]
    nodes = _count(spec.get("trainer", {}), "numNodes", _count(policy, "numNodes", 0))
    if has_launcher := bool(policy.get("mpi", {}).get("runLauncherAsNode")):
        yield Role("launcher", 1, ())
    yield Role(_TRAIN_JOB_PART, max(1, nodes - 1) if has_launcher else nodes, ())


def _count(parent: Manifest, field: str, default: int) -> int:
    if type(count := parent.get(field, default)) is not int or count < 0:
        raise OwnerError(f"{field}: must be a whole number, not {count!r:.40}")
    return count


_TRAIN_JOB = OwnerKind(
    "trainer.kubeflow.org/v1alpha1",
    "TrainJob",
    "trainjobs",
    ("trainjob",),
    f"{_JOBSET}/jobset-name",
    f"{_JOBSET}/replicatedjob-name",
    _train_job_nodes,
)
OWNER_KINDS = (
    OwnerKind(
        "kubeflow.org/v1",
        "PyTorchJob",
        "pytorchjobs",
        ("pytorchjob",),
        "training.kubeflow.org/job-name",
        "training.kubeflow.org/replica-type",
        _replica_types,
    ),
    _TRAIN_JOB,
    OwnerKind(
        "kubeflow.org/v2beta1",
        "MPIJob",
        "mpijobs",
        ("mpijob",),
        "training.kubeflow.org/job-name",
        "training.kubeflow.org/job-role",
        _mpi_replica_types,
    ),
    OwnerKind(
        "kubeflow.org/v1",
        "MPIJob",
        "mpijobs",
        ("mpijob",),
        "training.kubeflow.org/job-name",
        "training.kubeflow.org/replica-type",
        _mpi_replica_types,
    ),
    OwnerKind(
        "jobset.x-k8s.io/v1alpha2",
        "JobSet",
        "jobsets",
        ("jobset", "js"),
        f"{_JOBSET}/jobset-name",
        f"{_JOBSET}/replicatedjob-name",
        _replicated_jobs,
    ),
    OwnerKind(
        "batch.volcano.sh/v1alpha1",
        "Job",
        "jobs",
        ("vcjob", "vcjobs", "vj", "volcano", "job.batch.volcano.sh", "jobs.batch.volcano.sh"),
        "volcano.sh/job-name",
        "volcano.sh/task-spec",
        _tasks,
    ),
)


class OwnerError(ValueError):
    """Something that the user can put right. The message says what."""


def owner_kinds(word: str) -> list[OwnerKind]:
    """A kind's versions, the newest first, by any name that kubectl knows it by."""

    def is_meant(kind: OwnerKind) -> bool:
        """A plain `job` is Kubernetes' own."""
        short = word.lower().removesuffix(f".{kind.api_version.partition('/')[0]}")
        return word.lower() in kind.aliases or (kind.kind != "Job" and short in _names(kind))

    if versions := list(filter(is_meant, OWNER_KINDS)):
        return versions
    known = ", ".join(dict.fromkeys(each.aliases[0] for each in OWNER_KINDS))
    raise OwnerError(
        f"the kind must be one of {known}, not {word!r}. For any other, write spec.attach yourself"
    )


@dataclass(frozen=True)
class Owner:
    kind: OwnerKind
    body: Manifest
    container: str | None = None
    plugin: str | None = None
    """Inspector's, if it is to be turned on."""
    library_image: str | None = None
    """Paceline's, if the pods are to be instrumented."""
    runtime: Manifest | None = None
    """A TrainJob's."""

    @property
    def name(self) -> str:
        return name_of(self.body)

    @property
    def uses_mpi(self) -> bool:
        return self.kind.kind == "MPIJob" or "mpi" in self._ml_policy

    @property
    def _ml_policy(self) -> Manifest:
        return dict((self.runtime or {}).get("spec", {}).get("mlPolicy", {}))

    @property
    def _labels(self) -> dict[str, str]:
        """Those that the patch must add."""
        return {} if "name" in self.body["metadata"] else {_ATTACH_LABEL: _usable_name(self.name)}

    def training_job(self) -> Manifest:
        metadata, (roles, others) = self.body["metadata"], self._roles()
        selector: Manifest = {"matchLabels": self._labels or {self.kind.name_label: self.name}}
        if others or self.kind is _TRAIN_JOB:
            names = [role.name for role in roles]
            test = {"key": self.kind.role_label, "operator": "In", "values": names}
            selector["matchExpressions"] = [test]

        spec: Manifest = {"attach": {"selector": selector}}
        if (nodes := sum(role.pods for role in roles)) and "elasticPolicy" not in self.body["spec"]:
            spec["nodes"] = nodes
        spec["trainerContainer"] = self._trainer(roles[0])["name"]
        if processes := self._processes(roles[0]):
            spec["processesPerNode"] = processes
        place = {"namespace": metadata["namespace"]} if metadata.get("namespace") else {}
        name = {"name": _usable_name(self.name)}
        return {
            "apiVersion": API_VERSION,
            "kind": "TrainingJob",
            "metadata": name | place,
            "spec": spec,
        }

    def patch(self) -> list[Manifest]:
        """A JSON patch, since a custom resource takes no strategic one. Empty if all is there."""
        before, after = self.body["spec"], copy.deepcopy(self.body["spec"])
        for role in self._roles()[0]:
            if self.kind is _TRAIN_JOB:
                self._wire_train_job(after, role)
            else:
                self._label(_at(after, role.path[:-1]))
                pod, name = _at(after, role.path), self._trainer(role)["name"]
                self._wire(pod, next(c for c in pod["containers"] if c["name"] == name))
        return list(_additions(before, after, "/spec"))

    def _roles(self) -> tuple[list[Role], list[Role]]:
        """Those that train, and the others: where some ask for GPUs, those that do not."""
        roles = list(self.kind.roles(self.body["spec"] | {"mlPolicy": self._ml_policy}))
        training = [role for role in roles if role.is_rank and self._has_trainer(role)]
        if not training:
            missing = f"a container {self.container}" if self.container else "any pods"
            raise OwnerError(f"{self.name} does not have {missing}")
        training = [role for role in training if _has_devices(self._trainer(role))] or training
        return training, [role for role in roles if role not in training]

    def _containers(self, role: Role) -> list[Manifest]:
        if self.kind is _TRAIN_JOB:
            resources = self.body["spec"].get("trainer", {}).get("resourcesPerNode", {})
            return [{"name": _TRAIN_JOB_PART, "resources": resources}]
        return list(_at(self.body["spec"], role.path)["containers"])

    def _has_trainer(self, role: Role) -> bool:
        return any(self.container in (None, c["name"]) for c in self._containers(role))

    def _trainer(self, role: Role) -> Manifest:
        def likeness(container: Manifest) -> tuple[bool, bool, bool]:
            name = container["name"]
            return name == self.container, _has_devices(container), name in _TRAINER_NAMES

        return max(self._containers(role), key=likeness)

    def _processes(self, role: Role) -> int:
        spec = self.body["spec"]
        stated = spec.get("nprocPerNode") or spec.get("slotsPerWorker")
        stated = str(stated or spec.get("trainer", {}).get("numProcPerNode"))
        return int(stated) if stated.isdecimal() else _gpus(self._trainer(role))

    def _wire(self, pod: Manifest, container: Manifest) -> None:
        variables = wiring.variables(container, self.plugin)
        wiring.wire(pod, container, variables, wiring.volumes(self.plugin))
        if self.library_image and not inject(pod, container, self.library_image):
            raise OwnerError(f"it cannot be instrumented, since {NO_COMMAND.cause}")

    def _label(self, template: Manifest) -> None:
        if self._labels:
            template.setdefault("metadata", {}).setdefault("labels", {}).update(self._labels)

    def _wire_train_job(self, spec: Manifest, role: Role) -> None:
        """As Kubeflow Trainer 2.2 has it. Only `trainer` may set the variables."""
        if self.library_image:
            raise OwnerError(
                "a TrainJob's patch cannot add the init container that --instrument needs. "
                "Install paceline-torch in its image and call observe(), or add the container "
                "to its runtime, as `paceline render` prints it"
            )
        trainer = spec.setdefault("trainer", {})
        container: Manifest = {"name": _TRAIN_JOB_PART, "env": trainer.get("env", [])}
        pod: Manifest = {"containers": [container]}
        self._wire(pod, container)
        trainer["env"] = container.pop("env")
        self._label(template := {"spec": pod})
        patches, manager = spec.setdefault("runtimePatches", []), f"{GROUP}/attach"
        if not (patch := next((each for each in patches if each.get("manager") == manager), None)):
            jobs: Manifest = {"template": {"spec": {"replicatedJobs": []}}}
            patches.append(patch := {"manager": manager, "trainingRuntimeSpec": jobs})
        wired = patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
        if all(each["name"] != role.name for each in wired):
            wired.append({"name": role.name, "template": {"spec": {"template": template}}})


def name_of(body: Manifest) -> str:
    """Before it is created, a job may have only the start of a name."""
    metadata = body.get("metadata") or {}
    return str(metadata.get("name") or str(metadata.get("generateName") or "").rstrip("-"))


def runtime_of(kind: OwnerKind, body: Manifest) -> tuple[str, str] | None:
    """The kind and name of a TrainJob's runtime."""
    reference = body["spec"].get("runtimeRef") if kind is _TRAIN_JOB else None
    return reference and (reference.get("kind", "ClusterTrainingRuntime"), reference["name"])


def _names(kind: OwnerKind) -> tuple[str, str]:
    return kind.kind.lower(), kind.plural


def _at(spec: Manifest, path: Path) -> Any:
    part: Any = spec
    for key in path:
        part = part[key]
    return part


def _gpus(container: Manifest) -> int:
    resources = container.get("resources", {})
    asked = resources.get("requests", {}) | resources.get("limits", {})
    return sum(int(count) for name, count in asked.items() if name.endswith("/gpu"))


def _has_devices(container: Manifest) -> bool:
    """A claim, under dynamic resource allocation, does not say how many or of which kind."""
    return bool(_gpus(container) or container.get("resources", {}).get("claims"))


def _usable_name(name: str) -> str:
    name = name.replace(".", "-")
    return (name if name[0].isalpha() else f"job-{name}")[:MAX_NAME_LENGTH].rstrip("-")


def _additions(before: Any, after: Any, path: str) -> Iterator[Manifest]:
    """The operations that turn one into the other, which has only more."""
    if isinstance(after, dict):
        for key, value in after.items():
            place = f"{path}/{str(key).replace('~', '~0').replace('/', '~1')}"
            if before.get(key) is None:
                yield {"op": "add", "path": place, "value": value}
            else:
                yield from _additions(before[key], value, place)
    elif isinstance(after, list) and len(after) == len(before):
        for number, (old, new) in enumerate(zip(before, after, strict=True)):
            yield from _additions(old, new, f"{path}/{number}")
    elif path.endswith("/command"):  # its words may repeat, so they cannot be told apart
        yield {"op": "replace", "path": path, "value": after}
    elif isinstance(after, list):
        for number, value in enumerate(after):
            if value not in before:
                last = not any(later in before for later in after[number:])
                yield {"op": "add", "path": f"{path}/{'-' if last else number}", "value": value}
