"""Checked decoding of the wire formats. Tenants write their own telemetry, so none is trusted."""

from pydantic import TypeAdapter

from paceline.wire.records import StepRecord
from paceline.wire.reports import Report

_RECORD = TypeAdapter(StepRecord)
_REPORT = TypeAdapter(Report)


def decode_record(line: bytes) -> StepRecord:
    """Raises ValueError for anything but a sound record."""
    return _RECORD.validate_json(line)


def decode_report(body: bytes) -> Report:
    """Raises ValueError for anything but a sound report."""
    return _REPORT.validate_json(body)


def encode_report(report: Report) -> bytes:
    return _REPORT.dump_json(report)
