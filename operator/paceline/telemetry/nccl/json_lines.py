"""Decodes Inspector's JSON lines, of every generation. What it cannot use, it counts.

Several generations share one version string, so features are told from the keys. From v4.3, a
`dump_stats` line opens each communicator's dump, and the records after it may have no header.
"""

import contextlib
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, MsgspecError, Raw, Struct, ValidationError, json

from paceline.telemetry.nccl.operations import Rows, Stream, count, merge

MAX_LINE_BYTES = 1024 * 1024
MAX_RANKS = 2**20

_Count = Annotated[int, Meta(ge=0, le=2**62)]
_Rank = Annotated[int, Meta(ge=0, le=MAX_RANKS)]
_Text = Annotated[str, Meta(max_length=256)]
_KernelTimed = Literal["kernel_gpu", "kernel_cpu"]
_KNOWN_VERSIONS, _MOST_VERSIONS_NAMED = {"", "v4.0", "v4.1", "v4.2", "v4.3"}, 4
_VERSION = re.compile(rb'"inspector_output_format_version"\s*:\s*"([\w.-]{1,32})"')
FOREIGN, NOT_JSON = "not an Inspector record", "cut off, nested too deeply, or not JSON"
_WRONG_TYPE = re.compile(r"Expected `int`, got `(\w+)` - at `\$\.([\w.]+)`")
_FAILURES = MsgspecError, ValueError, RecursionError
# A send and its receive get the same ordinal by counting, which a longer gap would upset.
_MAX_UNLOGGED_P2P = 16


class _Header(Struct):
    id: _Text
    rank: _Rank
    n_ranks: _Rank
    nnodes: _Rank
    comm_name: _Text = ""


class _Metadata(Struct, gc=False):
    hostname: _Text
    pid: _Count
    dump_timestamp_us: _Count = 0
    inspector_output_format_version: _Text = ""


class _Kernel(Struct, gc=False):
    kernel_stop_ts: _Count = 0


class _Trace(Struct, gc=False):
    kernel_events: tuple[_Kernel, ...] = ()


def _keys(prefix: str) -> dict[str, str]:
    suffixes = {"operation": "", "sn": "_sn", "size": "_msg_size_bytes", "us": "_exec_time_us"}
    suffixes |= {"timing": "_timing_source", "peer": "_peer"}
    return {field: prefix + suffix for field, suffix in suffixes.items()}


class _Collective(Struct, gc=False, rename=_keys("coll")):
    operation: _Text
    sn: _Count
    size: _Count
    us: _Count
    timing: _KernelTimed = "kernel_gpu"
    event_trace_ts: _Trace | None = None
    peer: int = -1


class _Transfer(Struct, gc=False, rename=_keys("p2p")):
    operation: _Text
    sn: _Count
    size: _Count
    us: _Count
    peer: _Rank
    timing: _KernelTimed = "kernel_gpu"
    event_trace_ts: _Trace | None = None


class _DumpStats(Struct, gc=False):
    coll_dropped_since_last_dump: _Count = 0
    p2p_dropped_since_last_dump: _Count = 0


class _Line(Struct, gc=False):
    header: Raw = Raw()
    """The same on most lines, so it is decoded once for them all."""
    metadata: _Metadata | None = None
    dump_stats: _DumpStats | None = None
    coll_perf: _Collective | None = None
    p2p_perf: _Transfer | None = None


_DECODER = json.Decoder(_Line)


class LogDecoder:
    """Decodes one log, a block of whole lines at a time."""

    def __init__(self) -> None:
        self.skipped = Counter[str]()
        """Lines, by reason."""
        self.overwritten = 0
        """Records that the plugin says it has lost, since its ring was full."""
        self.unknown_versions: set[str] = set()
        self._dump: tuple[Raw, _Metadata] | None = None
        self._transfers = defaultdict[tuple[str, int], Counter[Stream]](Counter)
        """By communicator and rank, which is how the log numbers them."""

    def decode(self, block: bytes) -> dict[Stream, Rows]:
        found: defaultdict[tuple[Any, ...], list[int]] = defaultdict(list)
        header = host = pid = operation = peer = None
        values: list[int] = []
        for line in self._parse(block):
            perf, where = line.coll_perf or line.p2p_perf, line.metadata
            if where and where.inspector_output_format_version not in _KNOWN_VERSIONS:
                self._note_version(where.inspector_output_format_version)
            if where and (stats := line.dump_stats):
                self._dump = line.header.copy(), where
                self.overwritten += stats.coll_dropped_since_last_dump
                self.overwritten += stats.p2p_dropped_since_last_dump
                continue
            if self._dump and not where:
                line.header, where = self._dump
            if not (perf and where):
                self.skipped[FOREIGN] += 1
                continue
            # Most lines carry on the stream of the line before, and comparing beats hashing.
            if not (
                line.header == header
                and perf.operation == operation
                and where.hostname == host
                and where.pid == pid
                and perf.peer == peer
            ):
                header, operation, peer = line.header, perf.operation, perf.peer
                host, pid = where.hostname, where.pid
                values = found[host, pid, bytes(header), operation, peer]
            ended = 0 if perf.event_trace_ts is None else _ended(perf.event_trace_ts)
            values += perf.sn, perf.size, perf.us, where.dump_timestamp_us, ended

        parts = []
        for key, values in found.items():
            table = np.frombuffer(array("q", values), np.int64).reshape(-1, 5).T[[0, 0, 1, 2, 3, 4]]
            if stream := _stream(*key):
                parts.append({stream: Rows(table)})
            else:
                self.skipped["a header that names no rank of a communicator"] += table.shape[1]
        operations = merge(parts)
        self.skipped["a repeat of another"] += sum(map(count, parts)) - count(operations)
        self._number_transfers({s: rows for s, rows in operations.items() if s.is_p2p})
        return operations

    def _note_version(self, version: str) -> None:
        if len(self.unknown_versions) < _MOST_VERSIONS_NAMED:
            self.unknown_versions.add(version)

    def _parse(self, block: bytes) -> Sequence[_Line]:
        with contextlib.suppress(*_FAILURES):
            return _DECODER.decode_lines(block)
        parsed = []
        # A byte-order mark may start any line of logs that were joined.
        for line in block.replace(b"\xef\xbb\xbf", b"").splitlines():
            try:
                if line := line.strip(b" \t\0"):
                    parsed.append(_DECODER.decode(line))
            except _FAILURES as error:
                self.skipped[_reason(error)] += 1
                if (version := _VERSION.search(line)) and version[
                    1
                ].decode() not in _KNOWN_VERSIONS:
                    self._note_version(version[1].decode())
        return parsed

    def _number_transfers(self, transfers: dict[Stream, Rows]) -> None:
        for stream, rows in transfers.items():
            self._transfers[stream.communicator, stream.rank][stream] += len(rows)
        for stream, rows in transfers.items():
            counts = self._transfers[stream.communicator, stream.rank]
            countable = rows.sequence.max() - counts.total() <= _MAX_UNLOGGED_P2P
            rows.ordinal[:] = np.arange(-len(rows), 0) + counts[stream] if countable else -1


def version_notice(version: str) -> str:
    return f"written in Inspector's format {version!r}, which this release does not know"


def _reason(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return NOT_JSON
    if wrong := _WRONG_TYPE.fullmatch(str(error)):
        return f"{wrong[2]} is a {wrong[1]}, and must be a whole number"
    if "_timing_source`" in str(error):
        return "timed on the CPU, which covers only the enqueue"
    return (
        "an impossible size, as Inspector writes for uint8"
        if "_size_bytes`" in str(error)
        else FOREIGN
    )


def _stream(host: str, pid: int, raw_header: bytes, operation: str, peer: int) -> Stream | None:
    try:
        header = json.decode(raw_header, type=_Header)
    except _FAILURES:
        return None
    place = header.id, header.comm_name, header.rank, header.n_ranks, header.nnodes
    stream = Stream(host, pid, *place, operation, peer)
    return (
        stream if max(stream.rank, peer) < stream.ranks and stream.is_p2p == (peer >= 0) else None
    )


def _ended(trace: _Trace) -> int:
    return max([kernel.kernel_stop_ts for kernel in trace.kernel_events], default=0)
