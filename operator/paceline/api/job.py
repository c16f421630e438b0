"""TrainingJob: a gang of pods that runs one distributed training script."""

import re
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Self

from pydantic import ConfigDict, Field, WithJsonSchema

from paceline.api.account import Decision, Reading, Signal, TimeAccount
from paceline.api.attachment import Attach, Attachment
from paceline.api.base import (
    GROUP,
    Column,
    Condition,
    Manifest,
    Model,
    Resource,
    immutable,
    rule,
    validated_by,
    with_condition,
)
from paceline.api.diagnosis import Baseline, Finding, Health
from paceline.api.pause import Pause
from paceline.api.policy import DEFAULT_POLICY, OBSERVING_POLICY, RemedyName
from paceline.api.units import Duration

PAUSED_ANNOTATION = f"{GROUP}/paused"
PAUSED_BY_ANNOTATION, PAUSED_REASON_ANNOTATION = f"{GROUP}/paused-by", f"{GROUP}/paused-reason"
EVACUATE_ANNOTATION = f"{GROUP}/evacuate"
REVERT_ANNOTATION = f"{GROUP}/revert"
RELEARN_ANNOTATION = f"{GROUP}/relearn"
RECORD_ANNOTATION = f"{GROUP}/record-grant"

# A pod's hostname is NAME-ATTEMPT-INDEX, and must fit in 63 characters.
MAX_NAME_LENGTH = 50
NAME_PATTERN = "^[a-z]([-a-z0-9]*[a-z0-9])?$"
NAME_ADVICE = (
    "metadata.name becomes part of hostnames: it must start with a letter, and have "
    f"at most {MAX_NAME_LENGTH} lower-case letters, digits and hyphens"
)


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


class CleanUp(StrEnum):
    STOP = "Stop"
    DELETE = "Delete"


_FIXED = (
    "podGroup",
    "nodes",
    "processesPerNode",
    "trainerContainer",
    "inspector",
    "template",
    "attach",
    "instrument",
    "maxActivations",
)


class GangScheduler(StrEnum):
    VOLCANO = "Volcano"
    COSCHEDULING = "Coscheduling"


class TrainingJobSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=validated_by(
            rule("has(self.template) != has(self.attach)", "needs one of template and attach"),
            rule("has(self.nodes) || has(self.attach)", "is required with a template", ".nodes"),
            rule(
                "!has(self.trainerContainer) || !has(self.template) || "
                "self.template.spec.containers.exists(c, c.name == self.trainerContainer)",
                "must be the name of a container in spec.template",
                ".trainerContainer",
            ),
            rule(
                "!has(self.attach) || !(self.suspend || has(self.deadline) || has(self.inspector))",
                "leaves the pods to their owner, and so excludes suspend, deadline and inspector",
                ".attach",
            ),
            rule(
                "!has(self.attach) || !(has(self.instrument) || has(self.maxActivations))",
                "cannot change the pods, and so excludes instrument and maxActivations; "
                "`paceline attach --instrument --patch` prints the patch for their owner",
                ".attach",
            ),
            rule("!has(self.attach) || !has(self.podGroup)", "excludes podGroup", ".attach"),
            *(immutable(field, "delete the job and apply it again") for field in _FIXED),
        )
    )

    nodes: int | None = Field(default=None, ge=1, le=10_000)
    """The number of pods. With `attach` it is optional, and the least to wait for."""
    processes_per_node: int = Field(default=1, ge=1, le=64)
    """The number of training processes in each pod."""
    policy: str | None = Field(default=None, min_length=1, max_length=253)
    """The StragglerPolicy to follow: by default `default`, or `observe` with `attach`."""
    suspend: bool = False
    """Frees all pods until it is cleared, when a new attempt starts."""
    restart_limit: int = Field(default=3, ge=0, le=1000)
    """How many times the job's own failure may restart the whole gang. Disruptions are free."""
    start_timeout: Duration = "15m"
    """How long some pods may hold nodes before all have started. Allow for pulling the image."""
    deadline: Duration | None = None
    """The job fails this long after it first ran. Resuming it starts the time again."""
    clean_up: CleanUp = CleanUp.STOP
    """When the job ends, `Stop` frees the pods' resources and keeps their logs. `Delete` keeps
    only the TrainingJob."""
    ttl_after_finished: Duration | None = None
    """The TrainingJob is deleted this long after it has succeeded or failed."""
    trainer_container: str | None = Field(default=None, max_length=63)
    """The container that runs `torchrun`, and whose exit decides. By default, the first."""
    instrument: bool | None = None
    """Brings the training library into the trainer's image and turns it on, with no change to the
    script. By default, as the chart's `instrument` says."""
    max_activations: int | None = Field(default=None, ge=1, le=100_000)
    """The most microbatches that a pipeline's rank may hold under a new order, summed over its
    stages. By default, as many as fit in half of its free memory."""
    inspector: Inspector | None = None
    """Turns on NCCL Inspector, unless the template names a profiler plugin of its own."""
    pod_group: GangScheduler | None = None
    """Makes a PodGroup for each attempt, so that this scheduler places all of its pods or none."""
    template: PodTemplate | None = None
    """A pod template, passed through whole."""
    attach: Attach | None = None
    """In place of a template: watch pods that something else runs."""

    @property
    def plugin(self) -> str | None:
        return self.inspector.plugin if self.inspector else None


class JobPhase(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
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

    @property
    def gist(self) -> tuple[RemedyName, bool, str]:
        """A time in its reason may move, which is no news."""
        return self.name, self.available, re.sub(r"\d\d:\d\d:\d\d", "", self.reason or "")


_OF_ONE_ATTEMPT = "DirectiveAccepted", "LibraryOn", "NodesTrusted"


class TrainingJobStatus(Model):
    phase: JobPhase = JobPhase.PENDING
    """Where the job is in its life."""
    restarts: int = 0
    """How many times a failure has restarted the gang; if attached, anything."""
    interruptions: int = 0
    """How many times a disruption, a suspension or a start's time-out has. These are free."""
    evacuations: int = 0
    """How many times `Evacuate` has. These are free too."""
    avoided_nodes: tuple[str, ...] = ()
    """The nodes that it was evacuated from, which later attempts keep off."""
    ready: str | None = None
    """Pods whose trainer has started, out of all, as `3/4`."""
    health: Health = Health.UNKNOWN
    """`Mitigated` when a verified remedy answers every finding. `Unknown` without telemetry.
    A job that has ended has none."""
    step_time: str | None = None
    """The recent step time, rounded, as `1.25s`."""
    slowdown: str | None = None
    """The step time's excess over the baseline, as `54%`."""
    remedy: RemedyName | None = None
    """The latest remedy in force."""
    paused: str | None = None
    """Set while this job or all are paused, with who asked, until when, and why."""
    next_step: str | None = None
    """What a person should do next, if anything."""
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
    relearned: str | None = None
    """The value of the annotation `paceline.dev/relearn` that was last obeyed."""
    last_failure: str | None = None
    """The pod, node and exit code that ended the last attempt, or what disrupted it."""
    start_time: datetime | None = None
    """When the job first ran."""
    starting_since: datetime | None = None
    """When the first pod got a node, until all have started."""
    stopping_since: datetime | None = None
    """When an attempt's pods were told to stop, until the next attempt is made."""
    resting_until: datetime | None = None
    """When the next attempt may be made, after one that never started."""
    attachment: Attachment | None = None
    """An attached job's pods, once all run."""
    completion_time: datetime | None = None
    """When it succeeded or failed."""
    conditions: tuple[Condition, ...] = ()
    """`Running`, `Succeeded`, `Failed`, `Healthy`, `PolicyFound`, `DirectiveAccepted`,
    `LinksDelegated`, `InspectorOn`, `Instrumented`, `LibraryOn`, `TelemetryComplete`, `Wired`,
    `NodesTrusted` and `Attached`."""

    def to_manifest(self) -> Manifest:
        manifest = super().to_manifest()
        return {k: v for k, v in manifest.items() if k != "health" or not self.phase.ended}

    @property
    def attempt(self) -> int:
        return self.restarts + self.interruptions + self.evacuations + 1

    @property
    def is_requeued(self) -> bool:
        """Whether its queue has taken a running attempt's pods away, and has yet to resume it."""
        running = self.condition("Running")
        return running is not None and running.reason == "Requeued"

    def availability(self, remedy: RemedyName) -> RemedyAvailability | None:
        return next((each for each in self.remedies if each.name == remedy), None)

    def standing(self, remedy: RemedyName) -> RemedyAvailability | None:
        """The first release's name for `availability`."""
        return self.availability(remedy)

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    def with_condition(
        self, kind: str, holds: bool | None, reason: str, message: str, now: datetime
    ) -> Self:
        conditions = with_condition(
            self.conditions, kind, holds, reason=reason, message=message, now=now
        )
        return self if conditions == self.conditions else self.replace(conditions=conditions)

    def waiting(self, reason: str, message: str, now: datetime) -> Self:
        return self.with_condition("Running", False, reason, message, now)

    def started(self, pods: int, now: datetime) -> Self:
        message = f"All {pods} pods of attempt {self.attempt} have started."
        status = self._timers_cleared().with_condition("Running", True, "Started", message, now)
        return status.replace(phase=JobPhase.RUNNING, start_time=self.start_time or now)

    def ended(self, phase: JobPhase, reason: str, message: str, now: datetime) -> Self:
        status = self._timers_cleared().waiting(phase.value, "The job has ended.", now)
        status = status.with_condition(phase.value, True, reason, message, now)
        return status.replace(phase=phase, completion_time=now)

    def afresh(self) -> Self:
        """For the next attempt. What was learned is dropped, as that may run on other nodes."""
        counts = "restarts", "interruptions", "evacuations"
        history = "decisions", "time_account", "last_failure", "start_time", "stopping_since"
        kept = {
            name: getattr(self, name) for name in (*counts, *history, "avoided_nodes", "relearned")
        }
        conditions = tuple(c for c in self.conditions if c.type not in _OF_ONE_ATTEMPT)
        ready = self.ready and f"0/{self.ready.partition('/')[2]}"
        return type(self)(phase=JobPhase.RESTARTING, ready=ready, conditions=conditions, **kept)

    def _timers_cleared(self) -> Self:
        return self.replace(starting_since=None, stopping_since=None, resting_until=None)


class TrainingJob(Resource):
    """A distributed training job that Paceline runs or attaches to, watches and repairs."""

    model_config = ConfigDict(
        json_schema_extra=validated_by(
            rule(
                f"self.metadata.name.size() <= {MAX_NAME_LENGTH} && "
                f"self.metadata.name.matches('{NAME_PATTERN}')",
                NAME_ADVICE,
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
        Column("Paused", ".status.paused"),
    )

    spec: TrainingJobSpec
    status: TrainingJobStatus = TrainingJobStatus()

    @property
    def policy(self) -> str:
        return self.spec.policy or (OBSERVING_POLICY if self.spec.attach else DEFAULT_POLICY)

    @property
    def pods(self) -> int:
        """How many an attempt has."""
        return self.status.attachment.pods if self.status.attachment else self.spec.nodes or 0

    @property
    def paused(self) -> bool:
        return self.pause(datetime.now(UTC)) is not None

    def pause(self, now: datetime) -> Pause | None:
        read = self.metadata.annotations.get
        who, why = read(PAUSED_BY_ANNOTATION), read(PAUSED_REASON_ANNOTATION)
        return Pause.read(read(PAUSED_ANNOTATION), who, why, now)

    @property
    def address(self) -> str:
        """As a command takes it."""
        return f"{self.metadata.name} -n {self.metadata.namespace}"

    @property
    def reverts(self) -> list[str]:
        """The Remediations that are to be undone."""
        return self.metadata.annotations.get(REVERT_ANNOTATION, "").replace(",", " ").split()
