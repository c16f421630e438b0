"""Cuts a node's telemetry down to a report's byte budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from paceline.telemetry.codec import encode_report, pack
from paceline.telemetry.nccl.operations import Operations, Rows, count
from paceline.wire.paths import PathReport
from paceline.wire.records import Heartbeat, StepRecord
from paceline.wire.reports import MAX_REPORT_BYTES, NicAnomaly, PodReport, Report

STEPS_PER_REPORT = 16
_LEAST_BYTES_AN_OPERATION = 32
_HALVINGS = 40


@dataclass
class PodTelemetry:
    records: list[StepRecord] = field(default_factory=list)
    heartbeats: list[Heartbeat] = field(default_factory=list)
    operations: Operations = field(default_factory=dict)


def summarize(
    pods: Mapping[str, PodTelemetry],
    anomalies: Sequence[NicAnomaly] = (),
    budget: int = MAX_REPORT_BYTES,
    paths: PathReport | None = None,
) -> Report:
    """A report in which each pod keeps to an equal share, so that none can crowd out another."""
    of_the_node = Report(pods=(), symptoms=tuple(anomalies), paths=paths)
    share = (budget - len(encode_report(of_the_node))) // max(1, len(pods))
    fitted = tuple(_fit(uid, telemetry, share) for uid, telemetry in pods.items())
    return replace(of_the_node, pods=fitted)


def _fit(pod_uid: str, telemetry: PodTelemetry, budget: int) -> PodReport:
    """Keep one step or operation in 2^k, for the least k that fits.

    The cut goes by number, never by time. Nodes that thin by different amounts then still have
    numbers in common, and their ranks can be compared.
    """
    records = telemetry.records
    while len({record.step for record in records}) > STEPS_PER_REPORT:
        finest = min(record.step & -record.step for record in records if record.step)
        records = [record for record in records if record.step % (2 * finest) == 0]

    for stride in (2**k for k in range(_HALVINGS)):
        operations = {s: _thinned(rows, stride) for s, rows in telemetry.operations.items()}
        if count(operations) * _LEAST_BYTES_AN_OPERATION > budget:
            continue
        pod = PodReport(
            pod_uid=pod_uid,
            records=tuple(record for record in records if record.step % stride == 0),
            pulses=tuple(
                p for p in telemetry.heartbeats if p.step_ms is None or p.steps_done % stride == 0
            ),
            operations=pack(operations),
        )
        if len(encode_report(Report(pods=(pod,)))) <= budget:
            return pod
    return PodReport(pod_uid=pod_uid)


def _thinned(rows: Rows, stride: int) -> Rows:
    """By a hash, since every 2^k-th might always be the same one of a step's operations."""
    numbers = np.maximum(rows.ordinal, -2 - rows.ordinal)
    numbers = np.where(numbers >= 0, numbers, rows.sequence).astype(np.uint64)
    hashes = (numbers * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - _HALVINGS)
    return rows[hashes < 2**_HALVINGS // stride]
