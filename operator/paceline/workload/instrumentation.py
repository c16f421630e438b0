"""Brings the training library into an image that lacks it, and turns it on.

An init container copies the library into a volume, whose `sitecustomize` then comes first on
PYTHONPATH. If any of that keeps a pod from starting, the job starts again without it.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from paceline import __version__
from paceline.api.base import Manifest
from paceline.api.job import TrainingJob, TrainingJobStatus
from paceline.api.units import span
from paceline.wire.channels import BOOTSTRAP_FOLDER
from paceline.workload import pods as pod_facts
from paceline.workload import pythonpath, wiring

DEFAULT_IMAGE = f"paceline:{__version__}"


class Obstacle(NamedTuple):
    """Why a job cannot be instrumented."""

    reason: str
    cause: str


_STATE_PYTHONPATH = "the image's PYTHONPATH in its env (empty, if there is none)"
NO_COMMAND = Obstacle(
    "NoCommand", f"its container states neither a command nor {_STATE_PYTHONPATH}"
)
_NO_PYTHON = Obstacle(
    "NoPython", f"its image has no python3 on its PATH, and its container lacks {_STATE_PYTHONPATH}"
)
_NO_LIBRARY = Obstacle("NoLibrary", "the init container that copies Paceline's library cannot run")

_CONDITION, _NAME, _FOLDER = "Instrumented", "paceline-library", "/var/run/paceline/library"
_BOOTSTRAP = f"{_FOLDER}/{BOOTSTRAP_FOLDER}"
# The job must start even if the library cannot be had.
_COPY = f"python -m paceline.library {_FOLDER} || echo 'The job will run without Paceline.'"
_PULL_PATIENCE = timedelta(minutes=2)
"""Long enough for the kubelet to try a registry four times."""


@dataclass(frozen=True)
class Instrumentation:
    image: str = DEFAULT_IMAGE
    by_default: bool = False

    def applies_to(self, job: TrainingJob) -> bool:
        asked = self.by_default if job.spec.instrument is None else job.spec.instrument
        return asked and not _has_failed(job.status)

    def with_state(self, job: TrainingJob, pod: Manifest, now: datetime) -> TrainingJobStatus:
        """From the pod spec of the present attempt, since the default may have changed after it."""
        status, known = job.status, job.status.condition(_CONDITION)
        if _has_failed(status):
            return status
        if _is_injected(pod):
            message = "The training library is loaded into its command."
            return status.with_condition(_CONDITION, True, "Injected", message, now)
        if self.applies_to(job) and not pythonpath.can_prepend(pod_facts.trainer(job, pod)):
            return uninstrumented(status, NO_COMMAND, now)
        if known and known.reason == "Injected":
            message = "It is no longer the default."
            return status.with_condition(_CONDITION, False, "Off", message, now)
        return status


def inject(pod: Manifest, trainer: Manifest, image: str) -> bool:
    """Whether it could. If not, the obstacle is `NO_COMMAND`, and the pod is as it was."""
    if _is_injected(pod):
        return True
    if not pythonpath.can_prepend(trainer):
        return False
    pythonpath.prepend(trainer, _BOOTSTRAP)
    wiring.wire(pod, trainer, [], {_FOLDER: {"name": _NAME, "emptyDir": {}}})
    pod["initContainers"] = [_init_container(trainer, image), *(pod.get("initContainers") or ())]
    return True


def obstacle_in(job: TrainingJob, pod: Manifest, now: datetime) -> Obstacle | None:
    """What keeps this pod from starting, if instrumenting has brought that about."""
    copier = pod_facts.init_status(pod, _NAME)
    if copier.get("state", {}).get("terminated", {}).get("exitCode"):
        return _NO_LIBRARY
    patience = min(_PULL_PATIENCE, span(job.spec.start_timeout) / 2)
    if pod_facts.why_waiting(copier) and now - (job.status.starting_since or now) >= patience:
        return _NO_LIBRARY

    end = pod_facts.trainer_status(job, pod).get("state", {}).get("terminated", {})
    if end.get("reason") not in ("StartError", "ContainerCannotRun"):
        return None
    command = pod_facts.trainer(job, pod["spec"]).get("command") or []
    is_launched = _BOOTSTRAP in command and command[0] == pythonpath.IMAGES_PYTHON
    return _NO_PYTHON if is_launched and command[0] in end.get("message", "") else None


def uninstrumented(
    status: TrainingJobStatus, obstacle: Obstacle, now: datetime
) -> TrainingJobStatus:
    message = f"The job runs uninstrumented, since {obstacle.cause}."
    return status.with_condition(_CONDITION, False, obstacle.reason, message, now)


def _has_failed(status: TrainingJobStatus) -> bool:
    known = status.condition(_CONDITION)
    return bool(known and known.reason in (_NO_PYTHON.reason, _NO_LIBRARY.reason))


def _is_injected(pod: Manifest) -> bool:
    return any(container.get("name") == _NAME for container in pod.get("initContainers") or ())


def _init_container(trainer: Manifest, image: str) -> Manifest:
    """With the trainer's own user and resources, it passes the same quotas and admission checks."""
    security, resources = trainer.get("securityContext") or {}, trainer.get("resources") or {}
    return {
        "name": _NAME,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["/bin/sh", "-c", _COPY],
        "resources": {
            kind: {name: amounts[name] for name in ("cpu", "memory") if name in amounts}
            for kind in ("requests", "limits")
            if (amounts := resources.get(kind))
        },
        "securityContext": {
            **{key: security[key] for key in ("runAsNonRoot", "runAsUser") if key in security},
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumeMounts": [{"name": _NAME, "mountPath": _FOLDER}],
    }
