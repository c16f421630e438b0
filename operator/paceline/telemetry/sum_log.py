"""The latest steps of one process's sums.

Reports are many and are mostly never compared, so adding one only joins bytes. A log never changes,
and so may be read on any thread.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from sys import intern
from typing import NamedTuple

import numpy as np

from paceline.telemetry.nccl.operations import Integers, Process, Stream
from paceline.telemetry.sums import ProcessSums, Steps, Sums
from paceline.wire.reports import ProcessReport

KEPT_STEPS, _LEAST_EARLIER = 128, 8
"""By number, so that a log of every few steps takes less room. It keeps enough to compare with."""
MAX_STREAMS, _MAX_ROWS_A_STREAM = 256, 4 * KEPT_STEPS
_TRIMMED_AT = KEPT_STEPS + KEPT_STEPS // 4
_WORD = 8


class SumLog(NamedTuple):
    cadence: str = ""
    steps: bytes = b""
    streams: Mapping[Stream, bytes] = {}

    @classmethod
    def of(cls, sums: ProcessSums) -> "SumLog":
        streams = {stream: own.table.T.tobytes() for stream, own in sums.streams.items()}
        return cls(sums.cadence, sums.steps.table.T.tobytes(), streams)

    @property
    def last_step(self) -> int:
        return memoryview(self.steps).cast("q")[-Steps.COLUMNS] if self.steps else -1

    @property
    def step_table(self) -> Steps:
        return Steps(_table(self.steps, Steps.COLUMNS))

    def sums(self) -> ProcessSums:
        streams = {s: Sums(_table(rows, Sums.COLUMNS)) for s, rows in self.streams.items()}
        return ProcessSums(self.cadence, self.step_table, streams)

    def extended(
        self, cadence: str, steps: Sequence[int], sums: Iterable[tuple[Stream, Sequence[int]]]
    ) -> "SumLog":
        """Takes tables, row after row. Raises ValueError if they are misshapen or too many.

        Steps that do not follow the known ones start a new log.
        """
        news = _packed(steps, Steps.COLUMNS)
        known = self if cadence == self.cadence and steps[0] > self.last_step else _EMPTY
        streams = dict(known.streams)
        for stream, rows in sums:
            earlier_rows = streams.get(stream, b"")
            joined = earlier_rows + _packed(rows, Sums.COLUMNS)
            key = stream if earlier_rows else _interned(stream)
            streams[key] = joined[-_MAX_ROWS_A_STREAM * Sums.COLUMNS * _WORD :]
        log = SumLog(cadence, known.steps + news, streams)
        numbers = _numbers(log.steps, Steps.COLUMNS)
        if numbers[-1] - numbers[0] >= _TRIMMED_AT or len(numbers) > _TRIMMED_AT:
            earlier = bisect_left(numbers, numbers[-1] - KEPT_STEPS // 4)
            first = min(numbers[-1] - KEPT_STEPS + 1, numbers[max(0, earlier - _LEAST_EARLIER)])
            first = max(first, numbers[-KEPT_STEPS:][0])
            log = log._from(first) if first > numbers[0] else log
        if len(log.streams) > MAX_STREAMS:
            raise ValueError(f"a process may have {MAX_STREAMS} kinds of operation")
        return log

    def with_report(self, process: Process, report: ProcessReport) -> "SumLog":
        host, pid = process
        sums = ((Stream(host, pid, *stream), rows) for stream, rows in report.streams)
        return self.extended(report.cadence, report.steps, sums)

    def to_report(self, process: Process, lost: int = 0) -> ProcessReport:
        return ProcessReport(
            host=process.host,
            pid=process.pid,
            cadence=self.cadence,
            steps=_unpacked(self.steps),
            streams=tuple((s[2:9], _unpacked(rows)) for s, rows in self.streams.items()),
            lost=lost,
        )

    def _from(self, step: int) -> "SumLog":
        def recent(rows: bytes, columns: int) -> bytes:
            return rows[bisect_left(_numbers(rows, columns), step) * columns * _WORD :]

        streams = {s: recent(rows, Sums.COLUMNS) for s, rows in self.streams.items()}
        steps = recent(self.steps, Steps.COLUMNS)
        return SumLog(self.cadence, steps, {s: rows for s, rows in streams.items() if rows})


_EMPTY = SumLog()


def _interned(stream: Stream) -> Stream:
    """Thousands of ranks name the same few groups and operations."""
    return Stream._make(intern(field) if type(field) is str else field for field in stream)


def _numbers(rows: bytes, columns: int) -> Sequence[int]:
    return memoryview(rows).cast("q")[::columns]


def _packed(numbers: Sequence[int], columns: int) -> bytes:
    if not numbers or len(numbers) % columns:
        raise ValueError(f"{len(numbers)} numbers make no table of {columns} columns")
    try:
        return array("q", numbers).tobytes()
    except OverflowError as error:
        raise ValueError(error) from None


def _unpacked(rows: bytes) -> tuple[int, ...]:
    return tuple(memoryview(rows).cast("q"))


def _table(rows: bytes, columns: int) -> Integers:
    return np.frombuffer(rows, np.int64).reshape(-1, columns).T
