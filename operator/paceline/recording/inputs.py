"""The objects that a pass reads, cut down to what bears on it. No secret is among that."""

from collections.abc import Sequence
from dataclasses import replace

from paceline.api.base import Manifest, Metadata
from paceline.api.fabric import Fabric
from paceline.api.job import (
    EVACUATE_ANNOTATION,
    PAUSED_ANNOTATION,
    PAUSED_BY_ANNOTATION,
    PAUSED_REASON_ANNOTATION,
    RELEARN_ANNOTATION,
    REVERT_ANNOTATION,
    TrainingJob,
)
from paceline.api.policy import StragglerPolicySpec
from paceline.api.remediation import Remediation
from paceline.policy.inputs import ClusterState
from paceline.recording.format_v1 import Setting, State
from paceline.remedies.base import Placement

Stored = tuple[TrainingJob, tuple[Remediation, ...]]
Settings = tuple[StragglerPolicySpec | None, Placement | None, ClusterState]

_BEFORE_THEY_EXISTED = {"flapWindow": "0s"}
"""What a policy meant before it had these fields."""


def bare(job: TrainingJob, remediations: Sequence[Remediation]) -> Stored:
    """A pod template holds secrets, and so does the annotation in which kubectl repeats it."""
    pause = PAUSED_ANNOTATION, PAUSED_BY_ANNOTATION, PAUSED_REASON_ANNOTATION
    orders = *pause, RELEARN_ANNOTATION, REVERT_ANNOTATION, EVACUATE_ANNOTATION
    metadata = _named(job.metadata).replace(
        uid=job.metadata.uid,
        annotations={k: v for k, v in job.metadata.annotations.items() if k in orders},
    )
    status = job.status.replace(step_time=None, slowdown=None, time_account=None)
    job = job.replace(metadata=metadata, spec=job.spec.replace(template=None), status=status)
    return job, tuple(r.replace(metadata=_named(r.metadata)) for r in remediations)


def to_state(stored: Stored) -> State:
    job, remediations = stored
    return State(job.to_manifest(), [remediation.to_manifest() for remediation in remediations])


def from_state(state: State) -> Stored:
    remediations = tuple(map(Remediation.model_validate, state.remediations))
    return TrainingJob.model_validate(state.job), remediations


def to_setting(settings: Settings) -> Setting:
    policy, placement, cluster = settings
    return Setting(
        cluster.to_manifest(),
        policy.to_manifest() if policy else None,
        vars(placement) | {"fabric": _public_part(placement)} if placement else None,
    )


def from_setting(setting: Setting) -> Settings:
    policy, placement = None, None
    if setting.policy is not None:
        policy = StragglerPolicySpec.model_validate(_BEFORE_THEY_EXISTED | setting.policy)
    if fields := setting.placement:
        fabric = Fabric.model_validate(fields["fabric"])
        placement = replace(Placement(**fields), fabric=fabric, nodes=tuple(fields["nodes"]))
    return policy, placement, ClusterState.model_validate(setting.circumstances)


def _public_part(placement: Placement) -> Manifest:
    """Without the ways into the switches, the errors that may repeat them, or other tenants."""
    spec, status = placement.fabric.spec, placement.fabric.status
    return Fabric(
        metadata=_named(placement.fabric.metadata),
        spec=spec.replace(
            webhook=None,
            paths=tuple(path.replace(frr=None) for path in spec.paths),
            nodes=tuple(node for node in spec.nodes if node.name in placement.nodes),
        ),
        status=status.replace(
            dry_run=(), jobs=(), conditions=tuple(c.replace(message="") for c in status.conditions)
        ),
    ).to_manifest()


def _named(metadata: Metadata) -> Metadata:
    return Metadata(name=metadata.name, namespace=metadata.namespace)
