"""Cuts a node's records down to a report's byte budget."""

from collections.abc import Mapping, Sequence

from paceline.telemetry.codec import encode_report
from paceline.wire.records import StepRecord
from paceline.wire.reports import MAX_REPORT_BYTES, PodReport, Report

STEPS_PER_REPORT = 16


def summarize(
    records_by_pod: Mapping[str, Sequence[StepRecord]], budget: int = MAX_REPORT_BYTES
) -> Report:
    """A report in which each pod keeps to an equal share, so that none can crowd out another."""
    share = budget // max(1, len(records_by_pod))
    return Report(pods=tuple(_fit(uid, records, share) for uid, records in records_by_pod.items()))


def _fit(pod_uid: str, records: Sequence[StepRecord], budget: int) -> PodReport:
    """Keep every 2^k-th step, for the least k that fits.

    The cut goes by step number, never by time. Nodes that thin by different amounts then still
    have steps in common, and their ranks can be compared.
    """
    stride = 1
    while True:
        pod = PodReport(pod_uid=pod_uid, records=tuple(records))
        steps = {record.step for record in records}
        fits = len(steps) <= STEPS_PER_REPORT and len(encode_report(Report(pods=(pod,)))) <= budget
        if fits or not records:
            return pod
        stride *= 2
        records = [record for record in records if record.step and record.step % stride == 0]
