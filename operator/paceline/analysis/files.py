"""Reads one file of Inspector's or the flight recorder's output, whatever state it is in."""

import io
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from paceline.analysis.flight_recorder import (
    MAX_DUMP_BYTES,
    FlightDump,
    decode_dump,
    looks_like_a_dump,
)
from paceline.analysis.unpacking import PEEKED_BYTES, open_unpacked
from paceline.telemetry.nccl.json_lines import (
    FOREIGN,
    MAX_LINE_BYTES,
    NOT_JSON,
    LogDecoder,
    version_notice,
)
from paceline.telemetry.nccl.operations import Operations, count, merge
from paceline.telemetry.nccl.prometheus_text import decode_snapshot

_LOG_NAME = re.compile(r"\.(log|jsonl)(\.gz)?$", re.IGNORECASE)
_METRIC = re.compile(rb"nccl_\w+\{")
MOST_BAD_LINES = 100_000
# By how a file begins.
_MISTAKES = {
    re.compile(rb"(?s)\xff\xfe.\x00|\xfe\xff\x00"): "UTF-16 text. Save it as UTF-8",
    re.compile(rb'\s*\{\s*"schemaVersion"'): "a trace of torch.profiler, which is not read",
    re.compile(rb"PK\x03\x04"): "a zip archive. Unpack it",
    re.compile(rb"(?s).{257}ustar"): "a tar archive. Unpack it",
    re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*\{"): "a JSON array. Give a record a line: jq -c '.[]'",
    re.compile(rb"(\xef\xbb\xbf)?\s*\{\s*\n"): "indented JSON. Give a record a line: jq -c .",
}


@dataclass
class FileContent:
    operations: Operations = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    """Lines, by reason."""
    overwritten: int = 0
    dump: FlightDump | None = None
    problem: str = ""
    """Why some or all of the file was not read."""


def read_file(path: Path) -> FileContent:
    content, decoder, parts = FileContent(), LogDecoder(), []
    content.skipped = decoder.skipped
    try:
        with open_unpacked(path) as file:
            if looks_like_a_dump(start := file.peek(PEEKED_BYTES)):
                return _read_dump(path.name, file)
            if mistake := next((why for form, why in _MISTAKES.items() if form.match(start)), None):
                return FileContent(problem=mistake)
            is_log = None
            for block in _blocks(file, decoder.skipped):
                if decoder.skipped[NOT_JSON] + decoder.skipped[FOREIGN] > MOST_BAD_LINES:
                    raise OSError(f"over {MOST_BAD_LINES:,} of its lines are no records")
                if is_log is None:
                    is_log = b'"header"' in block or not _METRIC.search(block)
                    if is_log and b'"header"' not in block and not _LOG_NAME.search(path.name):
                        return FileContent(problem="not Inspector output")
                if is_log:
                    parts.append(decoder.decode(block))
                else:
                    text = block.decode("utf-8-sig", errors="replace")
                    parts.append(decode_snapshot(text, decoder.skipped))
    except (OSError, EOFError, zlib.error) as error:
        content.problem = (
            f"could not be read to the end ({getattr(error, 'strerror', '') or error})"
        )
    content.operations = merge(parts)
    if repeated := sum(map(count, parts)) - count(content.operations):
        content.skipped["a repeat of another"] += repeated
    content.overwritten = decoder.overwritten
    if decoder.unknown_versions and not content.problem:
        content.problem = version_notice(min(decoder.unknown_versions))
    if not content.operations and not content.problem:
        content.problem = "holds no Inspector record"
    return content


def _read_dump(name: str, file: io.BufferedReader) -> FileContent:
    if len(data := file.read(MAX_DUMP_BYTES + 1)) > MAX_DUMP_BYTES:
        return FileContent(problem=f"a flight recorder's dump may have {MAX_DUMP_BYTES >> 20} MiB")
    try:
        return FileContent(dump=decode_dump(name, data))
    except ValueError as error:
        return FileContent(problem=f"a flight recorder's dump, but {error}")


def _blocks(file: io.BufferedIOBase, skipped: Counter[str]) -> Iterator[bytes]:
    """Whole lines, and then whatever the file ends in."""
    unfinished, too_long = b"", False
    for chunk in _chunks(file):
        first_end = chunk.find(b"\n")
        if (
            too_long
            or len(unfinished) + (first_end if first_end >= 0 else len(chunk)) > MAX_LINE_BYTES
        ):
            skipped[f"longer than {MAX_LINE_BYTES // 2**20} MiB"] += not too_long
            unfinished, too_long = b"", first_end < 0
            chunk = b"" if too_long else chunk[first_end + 1 :]
        if whole := chunk.rfind(b"\n") + 1:
            yield unfinished + memoryview(chunk)[:whole]
            unfinished = b""
        unfinished += chunk[whole:]
    if unfinished:
        yield unfinished


def _chunks(file: io.BufferedIOBase) -> Iterator[bytes]:
    """What came before an error in a compressed file is not lost with it."""
    pieces: list[bytes] = []
    size = 0
    try:
        while piece := file.read1(MAX_LINE_BYTES - size):
            pieces.append(piece)
            if (size := size + len(piece)) == MAX_LINE_BYTES:
                yield b"".join(pieces)
                pieces, size = [], 0
    except (EOFError, zlib.error, OSError):
        yield b"".join(pieces)
        raise
    yield b"".join(pieces)
