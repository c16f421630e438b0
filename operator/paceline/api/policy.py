"""StragglerPolicy: when a job counts as slow, and what may be done about it."""

from collections.abc import Sequence
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import BeforeValidator, Field, WithJsonSchema

from paceline.api.base import Column, Model, Resource, rule, validated_by
from paceline.api.units import Duration, Percentage, share, span

DEFAULT_POLICY, OBSERVING_POLICY = "default", "observe"
MAX_PERSISTENCE_STEPS = 50


class RemedyName(StrEnum):
    REPLAN_PIPELINE = "ReplanPipeline"
    REWEIGHT_PATHS = "ReweightPaths"
    IN_NETWORK_REDUCTION = "InNetworkReduction"
    REBALANCE_BATCH = "RebalanceBatch"
    REORDER_RING = "ReorderRing"
    MULTIPATH = "Multipath"
    RECONNECT = "Reconnect"
    EVACUATE = "Evacuate"


_KIN_OF_RECONNECT = RemedyName.REPLAN_PIPELINE, RemedyName.REORDER_RING
"""Like these, it acts on a pipeline's links and gives a group new connections."""


class Mode(StrEnum):
    """From the strictest to the boldest."""

    OFF = "Off"
    OBSERVE = "Observe"
    APPROVE = "Approve"
    AUTO = "Auto"


# kubectl and Helm read a bare `Off` as the YAML boolean false, so that is accepted for it.
_YamlMode = Annotated[
    Mode,
    BeforeValidator(lambda value: Mode.OFF if value is False else value),
    WithJsonSchema(
        {
            # As alternatives, or the API server would offer "false" as a mode.
            "anyOf": [{"enum": [*map(str, Mode)]}, {"enum": [False]}],
            "x-kubernetes-preserve-unknown-fields": True,
        }
    ),
]


class Budget(Model):
    actions: int = Field(default=20, ge=0, le=1000)
    """How often it may be started on one job."""
    per: Duration = "1h"
    """Within any stretch of this length."""


class RemedyPolicy(Model):
    mode: _YamlMode = Mode.AUTO
    """`Off` proposes nothing. `Observe` only proposes. `Approve` waits for the Remediation's
    `spec.approved`. `Auto` acts. `Off` and `Observe` also withdraw a remedy in force."""
    cooldown: Duration = "0s"
    """How long after one ends the next must wait, unless it takes over from that one."""
    budget: Budget = Budget()
    """A limit for each job."""


def _strictest(policies: Sequence[RemedyPolicy]) -> RemedyPolicy:
    def starts_a_second(budget: Budget) -> float:
        return budget.actions / max(span(budget.per).total_seconds(), 1)

    return RemedyPolicy(
        mode=min((policy.mode for policy in policies), key=list(Mode).index),
        cooldown=max((policy.cooldown for policy in policies), key=span),
        budget=min((policy.budget for policy in policies), key=starts_a_second),
    )


class EvacuationBudget(Budget):
    actions: int = Field(default=2, ge=0, le=1000)
    """How often it may be started on one job."""
    per: Duration = "1d"
    """Within any stretch of this length."""


class EvacuationPolicy(RemedyPolicy):
    mode: _YamlMode = Mode.APPROVE
    """As for the other remedies."""
    cooldown: Duration = "30m"
    """How long after one begins, or fails, the next must wait."""
    budget: EvacuationBudget = EvacuationBudget()
    """A limit for each job."""
    restart_cost: Duration = "5m"
    """What a checkpoint and a restart take. It is proposed once a fault has cost as much."""
    checkpoint_timeout: Duration = "10m"
    """How long to wait for the checkpoint. After that it has failed, and the job trains on."""
    start_timeout: Duration = "15m"
    """How long the new attempt may take to start. After that it may use any node."""


class Remedies(Model):
    replan_pipeline: RemedyPolicy = RemedyPolicy()
    """Reorder the pipeline's operations to hide a slow link."""
    reweight_paths: RemedyPolicy = RemedyPolicy()
    """Move traffic off a Fabric's bad path. The strictest mode among the jobs moved decides."""
    in_network_reduction: RemedyPolicy = RemedyPolicy()
    """Sum a DDP job's gradients in a Fabric's aggregators or switches."""
    rebalance_batch: RemedyPolicy | None = None
    """Move samples from a slow rank to its peers. By default, as `replanPipeline`."""
    reorder_ring: RemedyPolicy | None = None
    """Reorder a data-parallel ring to avoid a slow link. By default, as `replanPipeline`."""
    multipath: RemedyPolicy | None = None
    """Spray data-parallel collectives over many connections. By default, as `replanPipeline`."""
    reconnect: RemedyPolicy | None = None
    """Move a process group to fresh connections, and so to other paths. By default, the stricter
    of `replanPipeline` and `reorderRing`, and held by their guards."""
    evacuate: EvacuationPolicy = EvacuationPolicy()
    """Take a checkpoint, and start a new attempt away from the culprit."""

    def of(self, remedy: RemedyName) -> RemedyPolicy:
        # A policy that only observed before a remedy existed must not let that one act.
        if remedy is RemedyName.RECONNECT and not self.reconnect:
            return _strictest([self.of(kin) for kin in _KIN_OF_RECONNECT])
        policy: RemedyPolicy = getattr(self, remedy.name.lower()) or self.replan_pipeline
        return policy

    def mode(self, remedy: RemedyName) -> Mode:
        return self.of(remedy).mode


class Persistence(Model):
    steps: int = Field(default=3, ge=1, le=MAX_PERSISTENCE_STEPS)
    """The number of steps in a row."""


_PLACEHOLDERS = rule(
    r"!self.matches(r'[$][{]?(node|culprit|namespaces|jobs)\b') || self.contains('(?P<')",
    "has a placeholder that is not one of $namespace, $job, $nodes and $culprits",
)


class Query(Model):
    name: str = Field(min_length=1, max_length=63)
    """As it appears in the job's status."""
    query: str = Field(min_length=1, max_length=2048, json_schema_extra=validated_by(_PLACEHOLDERS))
    """PromQL. It may use `$namespace` and `$job`, and `$nodes` and `$culprits` after `=~`."""


class Guard(Query):
    remedies: tuple[RemedyName, ...] = Field(default=(), max_length=len(RemedyName))
    """Those that it holds. By default, all."""

    def covers(self, remedy: RemedyName) -> bool:
        return not self.remedies or remedy in self.remedies


class SuspectNodes(Model):
    after: Duration = "30s"
    """How long a fault must have lasted to count against its node. An evacuation always does."""
    fade_after: Duration = "7d"
    """How long an incident counts, with ever less weight."""
    namespaces: int = Field(default=2, ge=2, le=100)
    """How many must have had an incident on a node to make it suspect, with no other evidence."""
    taint: bool = False
    """Whether a suspect node gets a `NoSchedule` taint. Set it in the chart's `defaultPolicy`,
    which gives the operator the right to."""
    taint_at_most: Percentage = "5%"
    """Of all nodes, rounded down."""


class StragglerPolicySpec(Model):
    namespaces: tuple[Annotated[str, Field(max_length=63)], ...] = Field(default=(), max_length=256)
    """Those whose jobs may use it, by name or as `team-*`. By default, all."""
    slowdown_threshold: Percentage = "10%"
    """How far above its healthy time a step must be to count as slow."""
    persistence: Persistence = Persistence()
    """How long a slowdown must last to be acted on, and a recovery to be believed."""
    flap_window: Duration = "1m"
    """A fault that returns within this time flaps. Its finding then stays open, with any remedy
    that costs little, until the place has been quiet for as long. `0s` turns that off."""
    hang_timeout: Duration = "10m"
    """How long live ranks may go without a step or a collective. Allow for checkpoints."""
    least_gain: Percentage = "5%"
    """The share of a step that a remedy must promise. To stay, it must deliver half of that."""
    approval_timeout: Duration = "1h"
    """How long a proposal stands under `Approve`. It then expires, and is made afresh."""
    keep_remediations: Duration = "7d"
    """How long an ended Remediation is kept, unless a budget or a cause still needs it."""
    remedies: Remedies = Remedies()
    """What each remedy may do."""
    guards: tuple[Guard, ...] = Field(default=(), max_length=16)
    """No remedy starts while one of these returns a series, or cannot be evaluated."""
    evidence: tuple[Query, ...] = Field(default=(), max_length=16)
    """Shown beside a job's findings. They raise none, and start or hold nothing."""
    suspect_nodes: SuspectNodes = SuspectNodes()
    """What is made of a node's past. Only the policy `default` decides this, for all jobs."""

    @property
    def slowdown_share(self) -> float:
        return share(self.slowdown_threshold)

    def guards_of(self, remedy: RemedyName) -> list[Guard]:
        names = [remedy]
        if remedy is RemedyName.RECONNECT and not self.remedies.reconnect:
            names += _KIN_OF_RECONNECT
        return [guard for guard in self.guards if any(map(guard.covers, names))]

    def admits(self, namespace: str) -> bool:
        return not self.namespaces or any(fnmatchcase(namespace, p) for p in self.namespaces)


class StragglerPolicy(Resource):
    """Thresholds, modes and brakes for the jobs that name it. An edit applies to running jobs."""

    plural = "stragglerpolicies"
    short_name = "spol"
    namespaced = False
    columns = (
        Column("Threshold", ".spec.slowdownThreshold"),
        Column("Steps", ".spec.persistence.steps", "integer"),
        Column("Replan", ".spec.remedies.replanPipeline.mode"),
        Column("Reweight", ".spec.remedies.reweightPaths.mode"),
        Column("Reduce", ".spec.remedies.inNetworkReduction.mode"),
        Column("Evacuate", ".spec.remedies.evacuate.mode"),
    )

    spec: StragglerPolicySpec = StragglerPolicySpec()
