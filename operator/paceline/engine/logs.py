"""Runs the engine once over the whole logs of an attempt that is over."""

from datetime import UTC, datetime

from paceline.api.base import Metadata
from paceline.api.job import JobPhase, TrainingJob, TrainingJobSpec, TrainingJobStatus
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.collective.detector import Comparison
from paceline.engine.job import Snapshot, decide
from paceline.policy.inputs import JobInputs
from paceline.telemetry.nccl.operations import Operations
from paceline.telemetry.nccl.summing import sum_by_step
from paceline.telemetry.sources.base import Host
from paceline.telemetry.sources.inspector import InspectorLogs
from paceline.telemetry.store import Telemetry
from paceline.telemetry.sum_log import SumLog

_ANY_TIME = datetime(2000, 1, 1, tzinfo=UTC)


def compare_ranks(operations: Operations, policy: StragglerPolicySpec) -> Comparison | None:
    """None if the logs span too few steps."""
    hosts = {stream.host: Host(stream.host, stream.host) for stream in operations}
    logs = InspectorLogs({p: SumLog.of(sums) for p, sums in sum_by_step(operations)}, hosts)
    telemetry = Telemetry(pods=len(hosts), inspector=logs, last_heard=_ANY_TIME, complete=True)
    job = TrainingJob(
        metadata=Metadata(name="logs"),
        spec=TrainingJobSpec(),
        status=TrainingJobStatus(phase=JobPhase.RUNNING),
    )
    outcome = decide(Snapshot(JobInputs(job=job, policy=policy), telemetry, _ANY_TIME))
    workings = outcome.diagnosis.workings
    return workings if isinstance(workings, Comparison) else None
