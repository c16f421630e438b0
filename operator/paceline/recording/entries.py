"""Writes and reads a recording's entries, and converts the operator's types to theirs and back."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from datetime import datetime
from io import BufferedIOBase
from typing import TypeVar

import msgspec

from paceline.api.job import TrainingJobStatus
from paceline.engine.job import Assessment
from paceline.recording import format_v1
from paceline.recording.format_v1 import VERSION, Entry, Memory, Outcome, Reported, Start, Stepped
from paceline.telemetry.sources.steps import HeardStep, History, Host
from paceline.telemetry.store import GangHistory, GangSnapshot
from paceline.wire.reports import NicAnomaly, PodReport

T = TypeVar("T")

_OPENING = re.compile(rb'\s*\{[^{]*"entry"\s*:\s*"Start"')
_MAX_LINE_BYTES = 2**30
_ENCODER, _DECODER = msgspec.json.Encoder(), msgspec.json.Decoder(Entry)


class RecordingError(ValueError):
    pass


def to_memory(history: History, gang: GangHistory) -> Memory:
    steps = tuple(_as(format_v1.HeardStep, heard) for heard in history.snapshot())
    return Memory(steps, _as(format_v1.GangSnapshot, gang.snapshot()))


def from_memory(memory: Memory) -> tuple[History, GangHistory]:
    history = History()
    for heard in memory.steps:
        history.adopt(_as(HeardStep, heard))
    return history, GangHistory.restored(_as(GangSnapshot, memory.gang))


def to_stepped(heard: HeardStep) -> Stepped:
    return Stepped(_as(format_v1.HeardStep, heard))


def from_stepped(stepped: Stepped) -> HeardStep:
    return _as(HeardStep, stepped.heard)


def to_reported(
    at: datetime, host: Host, report: PodReport, anomalies: tuple[NicAnomaly, ...] = ()
) -> Reported:
    return Reported(at, format_v1.Host(host.pod, host.node), report, anomalies)


def outcome_of(before: TrainingJobStatus, turn: Assessment) -> Outcome | None:
    """None for a turn that has changed nothing."""
    if not turn.decisions and turn.status.findings == before.findings:
        return None
    decisions = [decision.to_manifest() for decision in turn.decisions]
    return Outcome(decisions, [finding.to_manifest() for finding in turn.status.findings])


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
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RecordingError(f"line {number} is no entry of a recording ({error})") from None


def _as(kind: type[T], value: object) -> T:
    """Field by field, for as long as both types use the same names."""
    return msgspec.convert(msgspec.to_builtins(value, builtin_types=[datetime]), kind)
