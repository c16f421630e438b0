"""Reads one file of Inspector's or the flight recorder's output, whatever state it is in."""

import gzip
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
from paceline.telemetry.nccl.json_lines import MAX_LINE_BYTES, LogDecoder, version_notice
from paceline.telemetry.nccl.operations import Operations, count, merge
from paceline.telemetry.nccl.prometheus_text import decode_snapshot

_LOG_NAME = re.compile(r"\.(log|jsonl)(\.gz)?$", re.IGNORECASE)
_METRIC = re.compile(rb"nccl_\w+\{")
_ENOUGH_TO_TELL = 8192
_GZIP_MAGIC = b"\x1f\x8b"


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
        with io.BufferedReader(io.FileIO(path), _ENOUGH_TO_TELL) as raw:
            zipped = raw.peek(2).startswith(_GZIP_MAGIC)
            if not zipped and looks_like_a_dump(raw.peek(_ENOUGH_TO_TELL)):
                return _read_dump(path)
            is_log = None
            for block in _blocks(gzip.GzipFile(fileobj=raw) if zipped else raw, decoder.skipped):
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


def _read_dump(path: Path) -> FileContent:
    if path.stat().st_size > MAX_DUMP_BYTES:
        return FileContent(problem=f"a flight recorder's dump may have {MAX_DUMP_BYTES >> 20} MiB")
    try:
        return FileContent(dump=decode_dump(path.name, path.read_bytes()))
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
