"""The conditions that say whether a job is set up as it asks to be."""

from collections.abc import Collection, Mapping
from datetime import datetime

from paceline.api.job import TrainingJob, TrainingJobStatus
from paceline.api.policy import StragglerPolicySpec
from paceline.workload import render


def with_policy_state(
    job: TrainingJob, named: StragglerPolicySpec | None, now: datetime
) -> TrainingJobStatus:
    name, namespace = job.policy, job.metadata.namespace
    reason, message = "Found", f"Following StragglerPolicy {name}."
    if named is None:
        reason = "PolicyMissing"
        message = f"There is no StragglerPolicy {name}, so the job is only observed."
    elif not named.admits(namespace):
        reason = "PolicyForbidden"
        message = f"StragglerPolicy {name} is not for {namespace}, so the job is only observed."
    return job.status.with_condition("PolicyFound", reason == "Found", reason, message, now)


def with_node_state(
    status: TrainingJobStatus, nodes: Collection[str], disfavoured: Mapping[str, str], now: datetime
) -> TrainingJobStatus:
    """Of the nodes as the attempt found them. What it then finds of one itself is a finding."""
    if not (bad := [node for node in disfavoured if node in nodes]):
        return status.with_condition("NodesTrusted", True, "Trusted", "No node is suspect.", now)
    more = f" So are {len(bad) - 1} more of its nodes." * (len(bad) > 1)
    message = f"It runs on {bad[0]}, which is suspect. {disfavoured[bad[0]]}.{more}"
    message += " `paceline nodes` has the details."
    return status.with_condition("NodesTrusted", False, "SuspectNode", message, now)


def with_template_state(job: TrainingJob, now: datetime) -> TrainingJobStatus:
    status = job.status
    if warning := render.overrides(job):
        status = status.with_condition("Wired", False, "VariablesOverridden", warning, now)
    if not job.spec.plugin:
        return status
    reason, message = "Configured", f"NCCL is told to load {job.spec.plugin}."
    if taken := render.has_own_profiler(job):
        reason, message = "OtherProfiler", render.OWN_PROFILER
    return status.with_condition("InspectorOn", not taken, reason, message, now)
