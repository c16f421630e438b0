"""StragglerPolicy: when a job counts as slow, and what may be done about it."""

from enum import StrEnum
from typing import Annotated

from pydantic import BeforeValidator, Field, WithJsonSchema

from paceline.api.base import Column, Model, Resource, rule, validated_by

DEFAULT_POLICY = "default"
MAX_PERSISTENCE_STEPS = 50

_PERCENTAGE = r"^[1-9][0-9]{0,2}([.][0-9]{1,2})?%$"


class RemedyName(StrEnum):
    REPLAN_PIPELINE = "ReplanPipeline"
    REWEIGHT_PATHS = "ReweightPaths"
    IN_NETWORK_REDUCTION = "InNetworkReduction"


class Mode(StrEnum):
    OFF = "Off"
    OBSERVE = "Observe"
    APPROVE = "Approve"
    AUTO = "Auto"


# kubectl and Helm read a bare `Off` as the YAML boolean false, so that is accepted for it.
_YamlMode = Annotated[
    Mode,
    BeforeValidator(lambda value: Mode.OFF if value is False else value),
    WithJsonSchema(
        {"enum": [*map(str, Mode), False], "x-kubernetes-preserve-unknown-fields": True}
    ),
]


class RemedyPolicy(Model):
    mode: _YamlMode = Mode.AUTO
    """`Off` proposes nothing. `Observe` only proposes. `Approve` waits for the Remediation's
    `spec.approved`. `Auto` acts. `Off` and `Observe` also withdraw a remedy in force."""


class Remedies(Model):
    replan_pipeline: RemedyPolicy = RemedyPolicy()
    """Reorder the pipeline's operations to hide a slow link."""
    reweight_paths: RemedyPolicy = RemedyPolicy()
    """Move traffic off a Fabric's bad path. The strictest mode among the jobs moved decides."""
    in_network_reduction: RemedyPolicy = RemedyPolicy()
    """Sum a DDP job's gradients in a Fabric's aggregators or switches."""

    def mode(self, remedy: RemedyName) -> Mode:
        policy: RemedyPolicy = getattr(self, remedy.name.lower())
        return policy.mode


class Persistence(Model):
    steps: int = Field(default=3, ge=1, le=MAX_PERSISTENCE_STEPS)
    """The number of steps in a row."""


class StragglerPolicySpec(Model):
    slowdown_threshold: str = Field(
        default="10%",
        max_length=16,
        json_schema_extra=validated_by(
            rule(f"self.matches('{_PERCENTAGE}')", "must be a percentage from 1% to 999%, as 15%")
        ),
    )
    """How far above its healthy time a step must be to count as slow."""
    persistence: Persistence = Persistence()
    """How long a slowdown must last to be acted on, and a recovery to be believed."""
    hang_seconds: int = Field(default=600, ge=10, le=86_400)
    """How long live ranks may go without a step or a collective. Allow for checkpoints."""
    remedies: Remedies = Remedies()
    """A mode for each remedy."""

    @property
    def slowdown_share(self) -> float:
        return float(self.slowdown_threshold.removesuffix("%")) / 100


class StragglerPolicy(Resource):
    """Thresholds and remedy modes for the jobs that name it. An edit applies to running jobs."""

    plural = "stragglerpolicies"
    short_name = "spol"
    namespaced = False
    columns = (
        Column("Threshold", ".spec.slowdownThreshold"),
        Column("Steps", ".spec.persistence.steps", "integer"),
        Column("ReplanPipeline", ".spec.remedies.replanPipeline.mode"),
        Column("ReweightPaths", ".spec.remedies.reweightPaths.mode"),
        Column("InNetworkReduction", ".spec.remedies.inNetworkReduction.mode"),
    )

    spec: StragglerPolicySpec = StragglerPolicySpec()
