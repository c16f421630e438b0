"""Writes and reads a recording's entries, and converts the operator's types to theirs and back."""

import codecs
import gzip
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from io import BufferedIOBase
from typing import Any, TypeVar, cast

import msgspec

from paceline.api.account import Decision
from paceline.api.diagnosis import Finding
from paceline.recording import format_v1
from paceline.recording.format_v1 import VERSION, Entry, Memory, Outcome, Reported, Start, Stepped
from paceline.telemetry.sources.base import Delivery, Host
from paceline.telemetry.sources.steps import JoinedStep
from paceline.telemetry.store import TelemetryStore

T = TypeVar("T")

_OPENING = re.compile(rb'\s*\{[^{]*"entry"\s*:\s*"Start"')
_MAX_LINE_BYTES = 2**29
# A source dumps its large parts as calls, so other threads get their turns while they are encoded.
_ENCODER = msgspec.json.Encoder(enc_hook=lambda part: part())
_DECODER = msgspec.json.Decoder(Entry)


class RecordingError(ValueError):
    pass


def memory_of(store: TelemetryStore) -> Callable[[], bytes]:
    """Fixes what the store holds now. Encoding it is slow, and may be done on any thread."""
    steps, fields = store.steps.dump(), cast("format_v1.GangSnapshot", store.dump())
    return lambda: encode(Memory(tuple(_as(format_v1.HeardStep, step) for step in steps), fields))


def from_memory(memory: Memory) -> TelemetryStore:
    store = TelemetryStore()
    for step in memory.steps:
        store.steps.adopt(_as(JoinedStep, step))
    store.load(_plain(memory.gang))
    return store


def to_stepped(joined: JoinedStep) -> Stepped:
    return Stepped(_as(format_v1.HeardStep, joined))


def from_stepped(stepped: Stepped) -> JoinedStep:
    return _as(JoinedStep, stepped.heard)


def to_reported(delivery: Delivery) -> Reported:
    """All of the report but its step records, so a new kind of telemetry is recorded unasked."""
    report, anomalies, host, at = delivery
    rest = replace(report, pod_uid="", records=())
    return Reported(at, format_v1.Host(host.pod, host.node), rest, tuple(anomalies))


def from_reported(entry: Reported) -> Delivery:
    return Delivery(entry.report, entry.symptoms, Host(entry.host.pod, entry.host.node), entry.at)


def to_outcome(
    before: Sequence[Finding], findings: Sequence[Finding], decisions: Sequence[Decision]
) -> Outcome | None:
    """None for a pass that has changed nothing."""
    if not decisions and findings == before:
        return None
    return Outcome([made.to_manifest() for made in decisions], [f.to_manifest() for f in findings])


def opens_recording(first_line: bytes) -> bool:
    return bool(_OPENING.match(first_line.removeprefix(codecs.BOM_UTF8)))


def encode(entry: Entry) -> bytes:
    return _ENCODER.encode(entry) + b"\n"


def read(file: BufferedIOBase) -> Iterator[Entry]:
    """Raises RecordingError where it stops making sense, after all that came before."""
    number = 0
    try:
        while line := file.readline(_MAX_LINE_BYTES):
            number += 1
            if len(line) == _MAX_LINE_BYTES:
                raise RecordingError(f"line {number} is over {_MAX_LINE_BYTES >> 20} MiB long")
            if line.isspace():
                continue
            entry = _DECODER.decode(line.removeprefix(codecs.BOM_UTF8))
            if isinstance(entry, Start) and entry.version != VERSION:
                raise RecordingError(
                    f"its format is version {entry.version}, and this program reads {VERSION}. "
                    f"Use Paceline {entry.written_by} or later"
                )
            yield entry
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise RecordingError(f"it is cut short or damaged after line {number}") from None
    except OSError as error:
        raise RecordingError(f"{error.strerror or error}, after line {number}") from None
    except RecursionError:
        raise RecordingError(f"line {number} is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RecordingError(f"line {number} is no entry of a recording ({error})") from None


def _as(kind: type[T], value: object) -> T:
    """Field by field, for as long as both types use the same names."""
    return msgspec.convert(_plain(value), kind)


def _plain(value: object) -> Any:
    return msgspec.to_builtins(value, builtin_types=[datetime])
