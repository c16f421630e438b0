"""The conditions that say whether a job is set up as it asks to be."""

from datetime import datetime

from paceline.api.base import with_condition
from paceline.api.job import TrainingJob, TrainingJobStatus
from paceline.api.policy import StragglerPolicySpec
from paceline.controller import render


def with_policy_state(
    job: TrainingJob, named: StragglerPolicySpec | None, now: datetime
) -> TrainingJobStatus:
    name, namespace = job.spec.policy, job.metadata.namespace
    reason, message = "Found", f"Following StragglerPolicy {name}."
    if named is None:
        reason = "PolicyMissing"
        message = f"There is no StragglerPolicy {name}, so the job is only observed."
    elif not named.admits(namespace):
        reason = "PolicyForbidden"
        message = f"StragglerPolicy {name} is not for {namespace}, so the job is only observed."
    return _with(job, "PolicyFound", reason == "Found", reason, message, now)


def with_inspector_state(job: TrainingJob, now: datetime) -> TrainingJobStatus:
    if not job.spec.inspector:
        return job.status
    reason, message = "Configured", f"NCCL is told to load {job.spec.inspector.plugin}."
    if taken := render.has_own_profiler(job):
        reason = "OtherProfiler"
        message = "The template sets NCCL_PROFILER_PLUGIN itself, so Inspector is left off."
    return _with(job, "InspectorOn", not taken, reason, message, now)


def _with(
    job: TrainingJob, kind: str, holds: bool, reason: str, message: str, now: datetime
) -> TrainingJobStatus:
    conditions = with_condition(
        job.status.conditions, kind, holds, reason=reason, message=message, now=now
    )
    return job.status.replace(conditions=conditions)
