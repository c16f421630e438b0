"""One process's latest operations. Reports are many and small, so adding one copies nothing old."""

from collections.abc import Sequence

import numpy as np

from paceline.telemetry.nccl.operations import Operations, Rows, Stream, merge

KEPT_OPERATIONS = 4096
"""For each process. The oldest go first, so it bounds the steps that can be compared."""
_TRIMMED_AT = KEPT_OPERATIONS + KEPT_OPERATIONS // 8
_MAX_STREAMS = 256


class RecentOperations:
    def __init__(self) -> None:
        self._buffers: dict[Stream, _Buffer] = {}
        self._count = 0
        self.news: dict[Stream, int] = {}
        """How many each stream has gained since this was last cleared."""

    def add(self, stream: Stream, columns: Sequence[Sequence[int]]) -> None:
        """Raises ValueError unless the columns make a table."""
        buffer = self._buffers.get(stream) or _Buffer()
        added = buffer.append(columns)
        self._buffers[stream], self.news[stream] = buffer, self.news.get(stream, 0) + added
        self._count += added

    def as_arrived(self) -> Operations:
        """Later additions leave these as they are, so another thread may read them."""
        return {stream: buffer.rows for stream, buffer in self._buffers.items()}

    def trim(self) -> None:
        """Cuts at one moment, so that all streams cover the same steps."""
        if self._count <= _TRIMMED_AT and len(self._buffers) <= _MAX_STREAMS:
            return
        own = merge([self.as_arrived()])
        cut = np.sort(np.concatenate([rows.logged_us for rows in own.values()]))[-KEPT_OPERATIONS:]
        kept = {s: rows[rows.logged_us >= cut[0]][-KEPT_OPERATIONS:] for s, rows in own.items()}
        busiest = sorted(kept, key=lambda stream: -len(kept[stream]))[:_MAX_STREAMS]
        self._buffers = {s: _Buffer(kept[s]) for s in busiest if len(kept[s])}
        self._count = sum(len(kept[stream]) for stream in self._buffers)
        self.news = {s: added for s, added in self.news.items() if s in self._buffers}


class _Buffer:
    def __init__(self, rows: Rows | None = None) -> None:
        self._table = rows.table if rows else np.empty((len(Rows.COLUMNS), 0), np.int64)
        self._filled = self._table.shape[1]

    @property
    def rows(self) -> Rows:
        return Rows(self._table[:, : self._filled])

    def append(self, columns: Sequence[Sequence[int]]) -> int:
        if len(columns) != len(Rows.COLUMNS) or not (added := len(columns[0])):
            raise ValueError("the columns do not make a table of operations")
        if (end := self._filled + added) > self._table.shape[1]:
            larger = np.empty((len(Rows.COLUMNS), end + end // 4), np.int64)
            larger[:, : self._filled] = self._table[:, : self._filled]
            self._table = larger
        try:
            self._table[:, self._filled : end] = columns
        except OverflowError as error:
            raise ValueError(error) from None
        self._filled = end
        return added
