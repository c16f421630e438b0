"""Brings the training library into an image that lacks it, and turns it on.

An init container copies the library into a volume, whose `sitecustomize` must then come first on
PYTHONPATH. A variable in the pod would replace the image's own, which cannot be seen from here. So
a shell prepends to it inside the container, and then becomes the container's command.
"""

from dataclasses import dataclass
from datetime import datetime

from paceline import __version__
from paceline.api.base import Manifest
from paceline.api.job import TrainingJob, TrainingJobStatus
from paceline.wire.channels import BOOTSTRAP_FOLDER
from paceline.workload import pods as pod_facts
from paceline.workload import wiring

DEFAULT_IMAGE = f"paceline:{__version__}"
NO_SHELL = "its image has no /bin/sh, with which to load Paceline's library"

_CONDITION, _NAME, _FOLDER = "Instrumented", "paceline-library", "/var/run/paceline/library"
_BOOTSTRAP = f"{_FOLDER}/{BOOTSTRAP_FOLDER}"
_PREPEND = f'export PYTHONPATH="{_BOOTSTRAP}${{PYTHONPATH:+:$PYTHONPATH}}"; exec "$@"'
_WRAPPER = ["/bin/sh", "-c", _PREPEND, "paceline"]
# The job must start even if the library cannot be had.
_COPY = f"python -m paceline.library {_FOLDER} || echo 'The job will run without Paceline.'"


@dataclass(frozen=True)
class Instrumentation:
    image: str = DEFAULT_IMAGE
    by_default: bool = False

    def applies_to(self, job: TrainingJob) -> bool:
        known = job.status.condition(_CONDITION)
        asked = self.by_default if job.spec.instrument is None else job.spec.instrument
        return asked and not (known and known.reason == "NoShell")


def inject(pod: Manifest, trainer: Manifest, image: str) -> None:
    if _is_injected(pod):
        return
    variables = {}
    if trainer.get("command"):
        trainer["command"] = [*_WRAPPER, *trainer["command"]]
    else:  # the image's entry point is unknown, but torchrun starts its workers with this
        variables["PYTHON_EXEC"] = f"{_BOOTSTRAP}/python"
    volume = {"name": _NAME, "emptyDir": {}}
    wiring.wire(pod, trainer, wiring.as_variables(variables), {_FOLDER: volume})
    pod["initContainers"] = [_init_container(trainer, image), *(pod.get("initContainers") or ())]


def with_state(job: TrainingJob, pod: Manifest, now: datetime) -> TrainingJobStatus:
    """From the pod spec of the present attempt, since the default may have changed after it."""
    status, known = job.status, job.status.condition(_CONDITION)
    if _is_injected(pod) and not (known and known.reason == "NoShell"):
        whom = "its command" if _is_wrapped(job, pod) else "the workers that torchrun starts"
        message = f"The training library is loaded into {whom}."
        return status.with_condition(_CONDITION, True, "Injected", message, now)
    if known and known.reason == "Injected":
        return status.with_condition(_CONDITION, False, "Off", "It is no longer the default.", now)
    return status


def lacks_shell(job: TrainingJob, pod: Manifest) -> bool:
    """Whether this pod could not start for want of the wrapper's shell."""
    end = pod_facts.trainer_status(job, pod).get("state", {}).get("terminated", {})
    unstarted = end.get("reason") in ("StartError", "ContainerCannotRun")
    return unstarted and _WRAPPER[0] in end.get("message", "") and _is_wrapped(job, pod["spec"])


def without_shell(status: TrainingJobStatus, now: datetime) -> TrainingJobStatus:
    message = f"The job runs uninstrumented, since {NO_SHELL}."
    return status.with_condition(_CONDITION, False, "NoShell", message, now)


def _is_injected(pod: Manifest) -> bool:
    return any(container.get("name") == _NAME for container in pod.get("initContainers") or ())


def _is_wrapped(job: TrainingJob, pod: Manifest) -> bool:
    return list(pod_facts.trainer(job, pod).get("command") or ())[: len(_WRAPPER)] == _WRAPPER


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
