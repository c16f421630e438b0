"""Makes of Inspector's logs the recording that the operator would have made of their job."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import numpy as np

from paceline.analysis.errors import AnalysisError
from paceline.api.base import Metadata, with_condition
from paceline.api.job import JobPhase, TrainingJob, TrainingJobSpec, TrainingJobStatus
from paceline.api.policy import StragglerPolicySpec
from paceline.policy.inputs import ClusterState
from paceline.recording import entries, format_v1
from paceline.recording.inputs import to_setting, to_state
from paceline.telemetry.nccl.attempts import split_attempts
from paceline.telemetry.nccl.operations import LogFormat, Operations
from paceline.telemetry.nccl.pod_summer import PodSummer
from paceline.telemetry.nccl.summing import by_process
from paceline.telemetry.sources.base import Delivery, Host
from paceline.wire.reports import PodReport

_LIVE_PERIOD = timedelta(seconds=2)
_FEWEST_PASSES, _MOST_PASSES = 50, 300
_LAST_DATE_US = 2**57
_NOTHING_YET = format_v1.Memory((), format_v1.GangSnapshot())


def as_recording(
    operations: Operations, name: str, notices: list[str]
) -> Iterator[format_v1.Entry]:
    logged = {stream: rows for stream, rows in operations.items() if stream.source is LogFormat.LOG}
    if not logged:
        source = "Prometheus text" if operations else "a flight recorder's dump"
        raise AnalysisError(
            f"{source} holds one moment, so there is nothing to replay. `paceline analyze` reads it"
        )
    attempts = sorted(split_attempts(logged), key=_began_us)
    for restarts, attempt in enumerate(attempts):
        began_us = _began_us(attempt)
        began = datetime.fromtimestamp(began_us / 1e6 * (0 < began_us < _LAST_DATE_US), UTC)
        hosts = len({stream.host for stream in attempt})
        yield _NOTHING_YET
        yield to_state((_job(name, hosts, restarts, began), ()))
        yield to_setting((StragglerPolicySpec(), None, ClusterState(rehearsal=True)))
        yield from _passes(attempt, began, notices)


def _passes(attempt: Operations, began: datetime, notices: list[str]) -> Iterator[format_v1.Entry]:
    processes = by_process(attempt)
    summers = {process: PodSummer() for process in processes}
    # Each process counts from its own first line, since the hosts' clocks need not agree.
    starts = {process: _began_us(own) for process, own in processes.items()}
    since_us = {
        stream: np.maximum.accumulate(rows.logged_us - starts[stream.process])
        for stream, rows in attempt.items()
    }
    lasted_us = min(_LAST_DATE_US // 4, max(1, *(int(times[-1]) for times in since_us.values())))
    lasted = timedelta(microseconds=lasted_us)
    passes = math.ceil(max(_FEWEST_PASSES, min(_MOST_PASSES, lasted / _LIVE_PERIOD)))
    if (period := lasted / passes) > 1.5 * _LIVE_PERIOD:
        notices.append(
            f"logs this long are judged every {period.total_seconds():.0f} s, "
            "so a time to detect may be that much too high"
        )

    edges_us = np.linspace(0, lasted_us, passes + 1)[1:]
    cuts = {s: [0, *np.searchsorted(times, edges_us, "right")] for s, times in since_us.items()}
    for number in range(passes):
        now = began + (number + 1) * period
        for process, own in processes.items():
            news = {s: rows[cuts[s][number] : cuts[s][number + 1]] for s, rows in own.items()}
            report = PodReport(
                pod_uid="", sums=tuple(summers[process].add(news, complete=number == passes - 1))
            )
            yield entries.to_reported(Delivery(report, (), Host(process.host, process.host), now))
        yield format_v1.Turn(now)


def _job(name: str, hosts: int, restarts: int, began: datetime) -> TrainingJob:
    running = with_condition((), "Running", True, reason="Logged", message="", now=began)
    return TrainingJob(
        metadata=Metadata(name=name),
        spec=TrainingJobSpec(nodes=hosts),
        status=TrainingJobStatus(phase=JobPhase.RUNNING, restarts=restarts, conditions=running),
    )


def _began_us(operations: Operations) -> int:
    return min(int(rows.logged_us.min()) for rows in operations.values())
