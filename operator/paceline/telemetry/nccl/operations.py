"""Logged operations, as one array for each process, communicator and kind of operation."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


class LogFormat(StrEnum):
    LOG = "log"
    """A JSON line for each operation."""
    LAST = "last"
    """Prometheus text from 2.29: each communicator's last operation."""
    MEAN = "mean"
    """Prometheus text from 2.30: means over an interval, with no communicator or rank."""


class Process(NamedTuple):
    host: str
    pid: int


class Stream(NamedTuple):
    host: str
    pid: int
    communicator: str
    name: str
    """Empty before 2.30."""
    rank: int
    """Within the communicator."""
    ranks: int
    nodes: int
    operation: str
    peer: int = -1
    """The other end of a Send or Recv."""
    source: LogFormat = LogFormat.LOG

    @property
    def process(self) -> Process:
        return Process(self.host, self.pid)

    @property
    def is_p2p(self) -> bool:
        return self.operation in ("Send", "Recv")


class Rows:
    """A stream's operations, in sequence."""

    COLUMNS = "sequence", "ordinal", "size_bytes", "duration_us", "logged_us", "ended_us"

    def __init__(self, table: Integers) -> None:
        self.table = table
        self.sequence: Integers = table[0]
        """As logged. A Send's is counted over all peers and both directions."""
        self.ordinal: Integers = table[1]
        """The same on every rank that took part. -1 if that cannot be known."""
        self.size_bytes: Integers = table[2]
        self.duration_us: Integers = table[3]
        self.logged_us: Integers = table[4]
        """When the line was written, which may be a whole dump interval later."""
        self.ended_us: Integers = table[5]
        """0 unless the log is verbose."""

    def __len__(self) -> int:
        return int(self.table.shape[1])

    def __getitem__(self, which: slice | Flags | Integers) -> "Rows":
        if isinstance(which, slice):
            return Rows(self.table[:, which])
        # Unlike indexing, this leaves each column in one piece, which is far quicker to read.
        return Rows(self.table.take(which.nonzero()[0] if which.dtype == bool else which, axis=1))

    def __reduce__(self) -> tuple[type["Rows"], tuple[Integers]]:
        return Rows, (self.table,)


Operations = Mapping[Stream, Rows]


def merge(parts: Iterable[Operations]) -> dict[Stream, Rows]:
    """Each stream in sequence, with an operation that is there twice kept once."""
    pieces = defaultdict(list)
    for part in parts:
        for stream, rows in part.items():
            pieces[stream].append(rows.table)
    merged = {}
    for stream, tables in pieces.items():
        rows = Rows(np.concatenate(tables, axis=1) if len(tables) > 1 else tables[0])
        if (rows.sequence[1:] <= rows.sequence[:-1]).any():
            rows = rows[np.unique(rows.sequence, return_index=True)[1]]
        merged[stream] = rows
    return merged


def count(operations: Operations) -> int:
    return sum(map(len, operations.values()))
