"""Checked decoding of the wire formats. Tenants write their own telemetry, so none is trusted."""

import gzip
from typing import TypeVar

from msgspec import DecodeError, json

from paceline.wire.records import Heartbeat, StepRecord
from paceline.wire.reports import Report

T = TypeVar("T")

REPORT_HEADERS = {"Content-Type": "application/json", "Content-Encoding": "gzip"}

_RECORD, _PULSE, _REPORT = json.Decoder(StepRecord), json.Decoder(Heartbeat), json.Decoder(Report)


def decode_record(line: bytes) -> StepRecord:
    """Raises ValueError for anything but a sound record."""
    return _decoded(_RECORD, line)


def decode_heartbeat(line: bytes) -> Heartbeat:
    """Raises ValueError for anything but a sound heartbeat."""
    return _decoded(_PULSE, line)


def decode_report(body: bytes) -> Report:
    """Raises ValueError for anything but a sound report."""
    return _decoded(_REPORT, body)


def encode_report(report: Report) -> bytes:
    return json.encode(report)


def compress_report(report: Report) -> bytes:
    """The operator's buffers for a connection stay as large as the largest body that it carried."""
    return gzip.compress(encode_report(report), compresslevel=1)


def _decoded(decoder: json.Decoder[T], data: bytes) -> T:
    try:
        return decoder.decode(data)
    except (DecodeError, RecursionError) as error:
        raise ValueError(error) from None
