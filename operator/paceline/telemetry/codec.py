"""Checked decoding of the wire formats. Tenants write their own telemetry, so none is trusted."""

from pydantic import TypeAdapter

from paceline.telemetry.nccl.operations import Operations
from paceline.wire.records import Pulse, StepRecord
from paceline.wire.reports import Report, StreamReport

_RECORD = TypeAdapter(StepRecord)
_PULSE = TypeAdapter(Pulse)
_REPORT = TypeAdapter(Report)


def decode_record(line: bytes) -> StepRecord:
    """Raises ValueError for anything but a sound record."""
    return _RECORD.validate_json(line)


def decode_pulse(line: bytes) -> Pulse:
    """Raises ValueError for anything but a sound pulse."""
    return _PULSE.validate_json(line)


def decode_report(body: bytes) -> Report:
    """Raises ValueError for anything but a sound report."""
    return _REPORT.validate_json(body)


def encode_report(report: Report) -> bytes:
    return _REPORT.dump_json(report)


def pack(operations: Operations) -> tuple[StreamReport, ...]:
    return tuple(
        StreamReport(stream=stream[:-1], columns=tuple(map(tuple, rows.table.tolist())))
        for stream, rows in operations.items()
        if len(rows)
    )
