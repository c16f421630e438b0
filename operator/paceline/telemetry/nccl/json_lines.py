"""Decodes Inspector's JSON lines, of every generation. What it cannot use, it counts.

All generations write the same version string, so features are told from the keys.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, MsgspecError, Struct, json

from paceline.telemetry.nccl.operations import Rows, Stream

MAX_LINE_BYTES = 1024 * 1024
MAX_RANKS = 2**20

_Count = Annotated[int, Meta(ge=0, le=2**62)]
_Rank = Annotated[int, Meta(ge=0, le=MAX_RANKS)]
_Text = Annotated[str, Meta(max_length=256)]
_FAILURES = MsgspecError, ValueError, RecursionError
# Sends and receives are paired by counting them, which a longer gap in the log would upset.
_MAX_UNLOGGED_P2P = 16


class _Header(Struct, frozen=True, gc=False):
    id: _Text
    rank: _Rank
    n_ranks: _Rank
    nnodes: _Rank
    comm_name: _Text = ""


class _Metadata(Struct, gc=False):
    hostname: _Text
    pid: _Count
    dump_timestamp_us: _Count = 0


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
    size: int
    us: _Count
    timing: str = ""
    event_trace_ts: _Trace | None = None
    peer: int = -1


class _Transfer(Struct, gc=False, rename=_keys("p2p")):
    operation: _Text
    sn: _Count
    size: int
    us: _Count
    peer: _Rank
    timing: str = ""
    event_trace_ts: _Trace | None = None


class _Line(Struct, gc=False):
    header: _Header
    metadata: _Metadata
    coll_perf: _Collective | None = None
    p2p_perf: _Transfer | None = None


_DECODER = json.Decoder(_Line)


class LogDecoder:
    """Decodes one log, a block of whole lines at a time."""

    def __init__(self) -> None:
        self.skipped = Counter[str]()
        """Lines, by reason."""
        self._last_ordinal: dict[Stream, int] = {}
        self._transfers = Counter[tuple[str, int]]()

    def decode(self, block: bytes) -> dict[Stream, Rows]:
        found: defaultdict[tuple[Any, ...], list[int]] = defaultdict(list)
        for line in self._parse(block):
            perf, where = line.coll_perf or line.p2p_perf, line.metadata
            if perf is None:
                self.skipped["not an Inspector record"] += 1
            elif perf.timing == "collective_cpu":
                self.skipped["timed on the CPU, which covers only the enqueue"] += 1
            elif not 0 <= perf.size < 2**62:
                self.skipped["a size beyond 64 bits, as Inspector writes for uint8"] += 1
            else:
                ended = 0 if perf.event_trace_ts is None else _ended(perf.event_trace_ts)
                key = where.hostname, where.pid, line.header, perf.operation, perf.peer
                found[key] += perf.sn, perf.size, perf.us, where.dump_timestamp_us, ended

        operations = {}
        for (host, pid, header, operation, peer), values in found.items():
            where_in = header.id, header.comm_name, header.rank, header.n_ranks, header.nnodes
            stream = Stream(host, pid, *where_in, operation, peer)
            table = np.array(values, np.int64).reshape(-1, 5).T[[0, 0, 1, 2, 3, 4]]
            if max(stream.rank, peer) < stream.ranks and stream.is_p2p == (peer >= 0):
                operations[stream] = Rows(table)
            else:
                self.skipped["a rank outside its communicator"] += table.shape[1]
        self._number_transfers({s: rows for s, rows in operations.items() if s.is_p2p})
        return operations

    def _parse(self, block: bytes) -> Sequence[_Line]:
        with contextlib.suppress(*_FAILURES):
            return _DECODER.decode_lines(block)
        parsed = []
        # A byte-order mark may start any line of logs that were joined.
        for line in block.replace(b"\xef\xbb\xbf", b"").splitlines():
            try:
                if line := line.strip(b" \t\0"):
                    parsed.append(_DECODER.decode(line))
            except _FAILURES:
                whole = line.startswith(b"{") and line.endswith(b"}")
                self.skipped["not an Inspector record" if whole else "cut off, or not JSON"] += 1
        return parsed

    def _number_transfers(self, transfers: dict[Stream, Rows]) -> None:
        for stream, rows in transfers.items():
            self._transfers[stream.communicator, stream.rank] += len(rows)
        for stream, rows in transfers.items():
            first = self._last_ordinal.get(stream, -1) + 1
            self._last_ordinal[stream] = first + len(rows) - 1
            unlogged = rows.sequence.max() - self._transfers[stream.communicator, stream.rank]
            countable = unlogged <= _MAX_UNLOGGED_P2P
            rows.ordinal[:] = first + np.arange(len(rows)) if countable else -1


def _ended(trace: _Trace) -> int:
    return max([kernel.kernel_stop_ts for kernel in trace.kernel_events], default=0)
