"""TrainingJob: a gang of pods that runs one distributed training script."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Self

from pydantic import ConfigDict, Field, WithJsonSchema

from paceline.api.account import Decision, Reading, Signal, TimeAccount
from paceline.api.base import (
    GROUP,
    Column,
    Condition,
    Manifest,
    Model,
    Resource,
    immutable,
    rule,
    switched_on,
    validated_by,
)
from paceline.api.diagnosis import Baseline, Finding, Health
from paceline.api.policy import DEFAULT_POLICY, RemedyName

PAUSED_ANNOTATION = f"{GROUP}/paused"
REVERT_ANNOTATION = f"{GROUP}/revert"
RECORD_ANNOTATION = f"{GROUP}/record-grant"

# A pod's hostname is NAME-ATTEMPT-INDEX, and must fit in 63 characters.
MAX_NAME_LENGTH = 50


def _open_object(required: str, schema: Manifest) -> Manifest:
    return {
        "type": "object",
        "x-kubernetes-preserve-unknown-fields": True,
        "required": [required],
        "properties": {required: schema},
    }


# The schema describes only what the rules need, so that no pod field is ever pruned.
_CONTAINERS = {
    "type": "array",
    "minItems": 1,
    "maxItems": 64,
    "items": _open_object("name", {"type": "string", "maxLength": 63}),
}
PodTemplate = Annotated[
    Manifest, WithJsonSchema(_open_object("spec", _open_object("containers", _CONTAINERS)))
]


class Inspector(Model):
    plugin: str = Field(pattern="^/", max_length=1024)
    """The path of `libnccl-profiler-inspector.so` in the trainer's image."""


class TrainingJobSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=validated_by(
            rule(
                "!has(self.trainerContainer) || "
                "self.template.spec.containers.exists(c, c.name == self.trainerContainer)",
                "must be the name of a container in spec.template",
                ".trainerContainer",
            ),
            *(
                immutable(field, "delete the job and apply it again")
                for field in (
                    "nodes",
                    "processesPerNode",
                    "trainerContainer",
                    "inspector",
                    "template",
                )
            ),
        )
    )

    nodes: int = Field(ge=1, le=10_000)
    """The number of pods."""
    processes_per_node: int = Field(default=1, ge=1, le=64)
    """The number of training processes in each pod."""
    policy: str = Field(default=DEFAULT_POLICY, min_length=1, max_length=253)
    """The StragglerPolicy to follow. While it is missing or forbidden, the job is only observed."""
    restart_limit: int = Field(default=3, ge=0, le=1000)
    """How many times a failure may restart the whole gang."""
    trainer_container: str | None = Field(default=None, max_length=63)
    """The container that runs `torchrun`. By default, the first."""
    inspector: Inspector | None = None
    """Turns on NCCL Inspector, unless the template names a profiler plugin of its own."""
    template: PodTemplate
    """A pod template, passed through whole."""


class JobPhase(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"

    @property
    def ended(self) -> bool:
        return self in (self.SUCCEEDED, self.FAILED)


class RemedyAvailability(Model):
    name: RemedyName
    """The remedy."""
    available: bool
    """Whether it can act on this job."""
    reason: str | None = None
    """Why it cannot, or why it leaves the present findings alone."""


class TrainingJobStatus(Model):
    phase: JobPhase = JobPhase.PENDING
    """Where the job is in its life."""
    restarts: int = 0
    """How many times a failure has restarted the gang."""
    evacuations: int = 0
    """How many times `Evacuate` has. These do not count towards the restart limit."""
    avoided_nodes: tuple[str, ...] = ()
    """The nodes that it was evacuated from, which later attempts keep off."""
    ready: str | None = None
    """Ready pods out of all, as `3/4`."""
    health: Health = Health.UNKNOWN
    """`Mitigated` when a verified remedy answers every finding. `Unknown` without telemetry."""
    step_time: str | None = None
    """The recent step time, rounded, as `1.25s`."""
    slowdown: str | None = None
    """The step time's excess over the baseline, as `54%`."""
    remedy: RemedyName | None = None
    """The latest remedy in force."""
    findings: tuple[Finding, ...] = ()
    """What is slow now."""
    past_findings: tuple[Finding, ...] = ()
    """The last few that ended within the hour."""
    remedies: tuple[RemedyAvailability, ...] = ()
    """What could be done for this job."""
    signals: tuple[Signal, ...] = ()
    """The telemetry and the means that the job has."""
    evidence: tuple[Reading, ...] = ()
    """The policy's extra evidence, while there are findings."""
    decisions: tuple[Decision, ...] = ()
    """The last 32, those to do nothing included."""
    time_account: TimeAccount | None = None
    """The time lost and won back, over all attempts."""
    baseline: Baseline | None = None
    """This attempt's healthy timings."""
    last_failure: str | None = None
    """The pod, node and exit code that ended the last failed attempt."""
    start_time: datetime | None = None
    """When the job first ran."""
    completion_time: datetime | None = None
    """When it succeeded or failed."""
    conditions: tuple[Condition, ...] = ()
    """`Running`, `Succeeded`, `Failed`, `Healthy`, `PolicyFound`, `DirectiveAccepted`,
    `LinksDelegated` and `InspectorOn`."""

    @property
    def attempt(self) -> int:
        return self.restarts + self.evacuations + 1

    def standing(self, remedy: RemedyName) -> RemedyAvailability | None:
        return next((standing for standing in self.remedies if standing.name == remedy), None)

    def afresh(self) -> Self:
        """For the next attempt. What was learned is dropped, as that may run on other nodes."""
        lasting = "restarts", "evacuations", "avoided_nodes", "decisions", "time_account"
        kept = {name: getattr(self, name) for name in (*lasting, "last_failure", "start_time")}
        conditions = tuple(c for c in self.conditions if c.type != "DirectiveAccepted")
        ready = self.ready and f"0/{self.ready.partition('/')[2]}"
        return type(self)(phase=JobPhase.RESTARTING, ready=ready, conditions=conditions, **kept)


class TrainingJob(Resource):
    """A distributed training job that Paceline runs, watches and repairs."""

    model_config = ConfigDict(
        json_schema_extra=validated_by(
            rule(
                f"self.metadata.name.size() <= {MAX_NAME_LENGTH} && "
                "self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')",
                "metadata.name becomes part of hostnames: it must start with a letter, and have "
                f"at most {MAX_NAME_LENGTH} lower-case letters, digits and hyphens",
            )
        )
    )
    plural = "trainingjobs"
    short_name = "tjob"
    columns = (
        Column("Phase", ".status.phase"),
        Column("Ready", ".status.ready"),
        Column("Health", ".status.health"),
        Column("Step", ".status.stepTime"),
        Column("Slowdown", ".status.slowdown"),
        Column("Remedy", ".status.remedy"),
        Column("Restarts", ".status.restarts", "integer"),
    )

    spec: TrainingJobSpec
    status: TrainingJobStatus = TrainingJobStatus()

    @property
    def paused(self) -> bool:
        return switched_on(self.metadata.annotations.get(PAUSED_ANNOTATION))

    @property
    def reverts(self) -> list[str]:
        """The Remediations that are to be undone."""
        return self.metadata.annotations.get(REVERT_ANNOTATION, "").replace(",", " ").split()
