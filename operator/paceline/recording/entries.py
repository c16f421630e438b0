"""The recording format: gzip, holding one JSON object a line, each tagged by its `entry`.

A recording is a run of segments. Each begins with Start, Memory, State and Setting, and so can be
read without those before it. What follows is in the order in which the operator met it.
"""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from datetime import datetime
from io import BufferedIOBase

import msgspec

from paceline.api.base import Manifest
from paceline.api.job import TrainingJobStatus
from paceline.policy.assessment import Assessment
from paceline.telemetry.gang import GangSnapshot
from paceline.telemetry.history import HeardStep, Host
from paceline.wire.reports import PodReport, Symptom

VERSION = 1
_OPENING = re.compile(rb'\s*\{[^{]*"entry"\s*:\s*"Start"')
_MAX_LINE_BYTES = 2**30


class _Entry(msgspec.Struct, tag_field="entry", tag=True, frozen=True, omit_defaults=True):
    pass


class Start(_Entry, frozen=True):
    version: int
    written_by: str = ""


class Memory(_Entry, frozen=True):
    """The telemetry that the operator holds. It is empty after a restart."""

    steps: tuple[HeardStep, ...]
    gang: GangSnapshot


class Stepped(_Entry, frozen=True):
    heard: HeardStep


class Reported(_Entry, frozen=True):
    at: datetime
    host: Host
    report: PodReport
    symptoms: tuple[Symptom, ...] = ()


class State(_Entry, frozen=True):
    """The stored objects, when they are not as the last turn left them: an approval, say."""

    job: Manifest
    remediations: list[Manifest]


class Setting(_Entry, frozen=True):
    """What surrounds the job, when it has changed."""

    circumstances: Manifest
    policy: Manifest | None = None
    placement: Manifest | None = None


class Turn(_Entry, frozen=True):
    at: datetime


class Outcome(_Entry, frozen=True):
    """What the last turn decided, and its findings if they changed. It is no input."""

    decisions: list[Manifest]
    findings: list[Manifest]


Entry = Start | Memory | Stepped | Reported | State | Setting | Turn | Outcome

_ENCODER, _DECODER = msgspec.json.Encoder(), msgspec.json.Decoder(Entry)


class RecordingError(ValueError):
    pass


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
