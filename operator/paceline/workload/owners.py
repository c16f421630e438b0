"""The kinds of job that Paceline can attach to: how each labels its pods, and how it is wired."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from paceline.api.base import API_VERSION, Manifest
from paceline.api.job import MAX_NAME_LENGTH
from paceline.workload import wiring
from paceline.workload.instrumentation import inject

Path = tuple[str | int, ...]

_JOBSET = "jobset.sigs.k8s.io"
_TRAINER_NAMES = "pytorch", "node", "trainer", "workload"
_TRAIN_JOB_PART = "node"
"""The name of both the replicated job and the container that train, in a TrainJob."""


@dataclass(frozen=True)
class Role:
    """Pods that are made from one template."""

    name: str
    pods: int
    path: Path
    """To the pod spec."""


@dataclass(frozen=True)
class OwnerKind:
    api_version: str
    kind: str
    plural: str
    aliases: tuple[str, ...]
    name_label: str
    role_label: str
    roles: Callable[[Manifest], Iterator[Role]]


def _replica_types(spec: Manifest) -> Iterator[Role]:
    for name, replicas in spec["pytorchReplicaSpecs"].items():
        path = "pytorchReplicaSpecs", name, "template", "spec"
        yield Role(name.lower(), replicas.get("replicas", 1), path)


def _replicated_jobs(spec: Manifest) -> Iterator[Role]:
    for number, each in enumerate(spec["replicatedJobs"]):
        pods = each.get("replicas", 1) * each["template"]["spec"].get("parallelism", 1)
        path = "replicatedJobs", number, "template", "spec", "template", "spec"
        yield Role(each["name"], pods, path)


def _tasks(spec: Manifest) -> Iterator[Role]:
    for number, task in enumerate(spec["tasks"]):
        path = "tasks", number, "template", "spec"
        yield Role(task.get("name", f"default{number}"), task.get("replicas", 1), path)


def _train_job_nodes(spec: Manifest) -> Iterator[Role]:
    """Its template is in its runtime, as is the number of nodes unless it gives one."""
    yield Role(_TRAIN_JOB_PART, spec.get("trainer", {}).get("numNodes", 0), ())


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


def owner_kind(word: str) -> OwnerKind:
    """By any name that kubectl knows it by. A plain `job` is Kubernetes' own."""
    for each in OWNER_KINDS:
        short = word.lower().removesuffix(f".{each.api_version.partition('/')[0]}")
        if word.lower() in each.aliases or (each.kind != "Job" and short in _names(each)):
            return each
    known = ", ".join(each.aliases[0] for each in OWNER_KINDS)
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

    def training_job(self) -> Manifest:
        metadata, (roles, others) = self.body["metadata"], self._roles()
        selector: Manifest = {"matchLabels": {self.kind.name_label: metadata["name"]}}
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
        name = {"name": _usable_name(metadata["name"])}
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
                self._wire_train_job(after)
            else:
                pod, name = _at(after, role.path), self._trainer(role)["name"]
                self._wire(pod, next(c for c in pod["containers"] if c["name"] == name))
        return list(_additions(before, after, "/spec"))

    def _roles(self) -> tuple[list[Role], list[Role]]:
        """Those that train, and the others: where some ask for GPUs, those that do not."""
        roles = list(self.kind.roles(self.body["spec"]))
        training = [role for role in roles if self._has_trainer(role)]
        if not training:
            missing = f"a container {self.container}" if self.container else "any pods"
            raise OwnerError(f"{self.body['metadata']['name']} does not have {missing}")
        training = [role for role in training if _gpus(self._trainer(role))] or training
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
            return name == self.container, bool(_gpus(container)), name in _TRAINER_NAMES

        return max(self._containers(role), key=likeness)

    def _processes(self, role: Role) -> int:
        spec = self.body["spec"]
        stated = str(spec.get("nprocPerNode") or spec.get("trainer", {}).get("numProcPerNode"))
        return int(stated) if stated.isdecimal() else _gpus(self._trainer(role))

    def _wire(self, pod: Manifest, container: Manifest) -> None:
        variables = wiring.variables(container, self.plugin)
        wiring.wire(pod, container, variables, wiring.volumes(self.plugin))
        if self.library_image:
            inject(pod, container, self.library_image)

    def _wire_train_job(self, spec: Manifest) -> None:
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
        job = {"name": _TRAIN_JOB_PART, "template": {"spec": {"template": {"spec": pod}}}}
        patch = {
            "manager": "paceline.dev/attach",
            "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [job]}}},
        }
        patches = spec.setdefault("runtimePatches", [])
        if all(each.get("manager") != patch["manager"] for each in patches):
            patches.append(patch)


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


def _usable_name(name: str) -> str:
    name = name.replace(".", "-")
    return (name if name[0].isalpha() else f"job-{name}")[:MAX_NAME_LENGTH].rstrip("-")


def _additions(before: Any, after: Any, path: str) -> Iterator[Manifest]:
    """The operations that turn one into the other, which has only more."""
    if isinstance(after, dict):
        for key, value in after.items():
            if before.get(key) is None:
                yield {"op": "add", "path": f"{path}/{key}", "value": value}
            else:
                yield from _additions(before[key], value, f"{path}/{key}")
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
