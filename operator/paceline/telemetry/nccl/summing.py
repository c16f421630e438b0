"""Sums one process's logged operations by step, as they come. An agent does this on the node."""

from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from paceline.telemetry.nccl.cadence import Cadence, CadenceFinder
from paceline.telemetry.nccl.operations import (
    Integers,
    Operations,
    Process,
    Rows,
    Stream,
    count,
    merge,
)
from paceline.telemetry.sums import (
    REPORTED,
    UNTIMED,
    ProcessSums,
    Steps,
    Sums,
    size_classes,
)

MOST_PENDING = 2**18
"""Operations of one process. Six steps must fit."""
_SAME_DUMP_US, _USUAL_DUMP_US = 2000, 10**6
_MOST_STREAMS, _MARKS_KEPT = 1024, 256


class StepSummer:
    def __init__(self, most_pending: int = MOST_PENDING) -> None:
        self._most_pending, self._finder, self._clock = most_pending, CadenceFinder(), _Clock()
        self._pending: Operations = {}
        self._cadence: Cadence | None = None
        self._tried_at = 0
        self._sequences: dict[Stream, int] = {}
        """The last of each stream that was summed."""
        self._last: tuple[int, int] | None = None
        """The last step that was summed, and when it ended."""
        self._busy_until_us = 0
        self._marks = deque[tuple[int, int]](maxlen=_MARKS_KEPT)
        self.dropped = 0
        """Operations in which no step could be found."""

    def mark(self, step: int, ended_us: int) -> None:
        """The training process has ended a step, which beats any inference."""
        if self._marks and step <= self._marks[-1][0]:
            self._marks.clear()
        self._marks.append((step, ended_us))

    def add(self, operations: Operations, complete: bool = False) -> ProcessSums | None:
        """The steps that are now whole. `complete` says that no more will come."""
        timed = self._clock.timed(dict(list(operations.items())[:_MOST_STREAMS]))
        self._finder.add(timed)
        self._pending = merge([self._pending, timed])
        if count(self._pending) > self._most_pending and not complete:
            self.dropped += count(self._pending)
            self._pending, self._cadence, self._finder, self._tried_at = (
                {},
                None,
                CadenceFinder(),
                0,
            )
        if not self._pending:
            return None
        if self._marks and not self._clock.blur_us:
            return self._sum(REPORTED, *self._reported_steps())
        if not (cadence := self._find_cadence(complete)):
            return None
        return self._sum(cadence.name, *self._inferred_steps(cadence), cadence)

    def _find_cadence(self, complete: bool) -> Cadence | None:
        known, pending = self._cadence, count(self._pending)
        if known and not any(map(known.counts, self._pending)) and self._outlived(known):
            self._finder, known, self._cadence, self._tried_at = CadenceFinder(), None, None, 0
            self._finder.add(self._pending)
        found = known and self._finder.rarer_than(known)
        if not known and (complete or pending > 1.05 * self._tried_at):
            found, self._tried_at = self._finder.first(self._pending, complete), pending
        if found and found != known:
            self._cadence, self._last = found, None
        doubted = self._cadence and not complete and self._finder.doubts(self._cadence)
        return None if doubted else self._cadence

    def _outlived(self, cadence: Cadence) -> bool:
        """As when the job has built new communicators."""
        latest_us = max(int(rows.ended_us[-1]) for rows in self._pending.values())
        return bool(self._last and latest_us - self._last[1] > max(6 * 10**7, 20 * cadence.step_us))

    def _reported_steps(self) -> tuple[Integers, Integers]:
        """Only those whose operations have surely been dumped."""
        steps, ended_us = np.array(self._marks).T
        latest_us = max(rows.logged_us[-1] for rows in self._pending.values())
        return steps[ended_us <= latest_us], ended_us[ended_us <= latest_us]

    def _inferred_steps(self, cadence: Cadence) -> tuple[Integers, Integers]:
        leads = [rows for stream, rows in self._pending.items() if cadence.counts(stream)]
        if not leads:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        done = np.concatenate([rows.sequence for rows in leads]) + (not cadence.lead.is_p2p)
        order = np.argsort(done)
        done, times = done[order], np.concatenate([rows.ended_us for rows in leads])[order]
        steps = np.unique((done - 1) // cadence.period)
        steps = steps[(steps + 1) * cadence.period <= done[-1]]
        start, times = times[0], np.maximum.accumulate(times)
        return steps, start + np.interp((steps + 1) * cadence.period, done, times - start).astype(
            np.int64
        )

    def _sum(
        self, name: str, steps: Integers, ended_us: Integers, cadence: Cadence | None = None
    ) -> ProcessSums | None:
        last_step, last_us = self._last or (-1, 0)
        if cadence is None and steps.size and steps[-1] < last_step:
            last_step, last_us = -1, 0  # the process has begun to count again
        steps, ended_us = steps[steps > last_step], ended_us[steps > last_step]
        if not steps.size:
            return None

        streams, summed, left = {}, [], {}
        logged, numbered = np.zeros((2, len(steps)))
        for stream, rows in self._pending.items():
            if cadence and cadence.counts(stream):
                place = np.searchsorted(steps, (rows.sequence - stream.is_p2p) // cadence.period)
            else:
                place = np.searchsorted(ended_us, rows.ended_us)
            if not (due := place < len(steps)).all():
                left[stream] = rows[~due]
            if due.any() and stream.ranks > 1:
                summed.append((own := rows[due], place[due]))
                if not stream.is_p2p:
                    before = self._sequences.get(stream, own.sequence[0] - 1)
                    logged += np.bincount(place[due], minlength=len(steps))
                    numbered += np.bincount(
                        place[due], np.diff(own.sequence, prepend=before), len(steps)
                    )
                    self._sequences[stream] = int(own.sequence[-1])
                streams[stream] = _summed(own, steps[place[due]], stream, not self._clock.blur_us)

        durations = np.diff(ended_us, prepend=last_us) // np.diff(steps, prepend=last_step)
        durations[0] *= bool(last_us)
        if len(self._sequences) > _MOST_STREAMS:
            self._sequences.clear()
        self._pending, self._last = left, (int(steps[-1]), int(ended_us[-1]))
        unlogged = (100 * (1 - logged / np.maximum(numbered, 1)) * (numbered > 0)).astype(np.int64)
        blur = np.full(len(steps), self._clock.blur_us)
        table = np.array(
            [
                steps,
                durations,
                ended_us,
                blur,
                *self._gaps_and_busy_time(summed, len(steps)),
                0 * steps,
                unlogged,
            ]
        )
        return ProcessSums(name, Steps(table), streams)

    def _gaps_and_busy_time(self, summed: list[tuple[Rows, Integers]], steps: int) -> Integers:
        gaps = np.zeros((3, steps), np.int64)
        if self._clock.blur_us or not summed:
            return gaps
        rows = Rows(np.concatenate([rows.table for rows, _ in summed], axis=1))
        order = np.argsort(began_us := rows.ended_us - rows.duration_us)
        place = np.concatenate([place for _, place in summed])[order]
        busy_until = np.maximum.accumulate(
            np.append(self._busy_until_us or began_us.min(), rows.ended_us[order])
        )
        idle, self._busy_until_us = began_us[order] - busy_until[:-1], int(busy_until[-1])
        present, first = np.unique(place, return_index=True)
        longest = np.zeros(steps, np.int64)
        np.maximum.at(longest, place, idle)
        # If other gaps are far longer, steps are being counted from the middle.
        gaps[0, present] = np.where(3 * idle[first] >= longest[present], idle[first], 0)
        gaps[1, present] = rows.sequence[order][first]
        gaps[2] = np.bincount(place, np.diff(busy_until) - np.maximum(idle, 0), steps)
        return gaps


def _summed(rows: Rows, steps: Integers, stream: Stream, has_end_times: bool) -> Sums:
    # A transfer's size may change with every microbatch, as between experts.
    classes = size_classes(rows.size_bytes) * (not stream.is_p2p)
    order = np.lexsort((classes, steps))
    rows, steps, classes = rows[order], steps[order], classes[order]
    starts = np.flatnonzero(np.diff(steps, prepend=-1) | np.diff(classes, prepend=-1))
    counts = np.diff(starts, append=len(rows))
    sizes = np.maximum(rows.size_bytes, 1).astype(float)
    mean_size = np.add.reduceat(sizes, starts) / counts
    least = np.minimum.reduceat(rows.duration_us / sizes, starts) * mean_size
    # Both ends of a transfer pick the same one, even if their steps begin a little apart.
    counted = stream.is_p2p & (rows.ordinal[starts] >= 0)
    sample = starts + counted * (-rows.ordinal[starts] % counts)
    columns = steps[starts], mean_size, counts, np.add.reduceat(rows.duration_us, starts), least
    timing = rows.duration_us[sample], rows.ended_us[sample] * has_end_times
    most = np.maximum.reduceat(rows.duration_us, starts)
    return Sums(np.array([column.astype(np.int64) for column in (*columns, *timing, most)]))


class _Clock:
    """Gives each operation an end time. Plain logs say only in which dump it was written."""

    def __init__(self) -> None:
        self.blur_us, self._dumped_us = 0, 0
        self._sequences: dict[Stream, int] = {}

    def timed(self, operations: Operations) -> Operations:
        news = {
            s: rows[rows.sequence > self._sequences.get(s, -1)] for s, rows in operations.items()
        }
        if not (news := {stream: rows for stream, rows in news.items() if len(rows)}):
            return news
        if all(rows.ended_us.all() for rows in news.values()):
            self.blur_us = 0
        else:
            self._spread(news)
        if len(self._sequences) > _MOST_STREAMS:
            self._sequences.clear()
        self._sequences |= {stream: int(rows.sequence[-1]) for stream, rows in news.items()}
        return news

    def _spread(self, operations: Operations) -> None:
        """Evenly over the time since the dump before."""
        lines = np.sort(np.concatenate([rows.logged_us for rows in operations.values()]))
        dumps = lines[np.diff(lines, prepend=lines[0] - _SAME_DUMP_US - 1) > _SAME_DUMP_US]
        lengths = np.diff(dumps, prepend=self._dumped_us or dumps[0])
        if (known := lengths[lengths > _SAME_DUMP_US]).size:
            self.blur_us = int(np.quantile(known, 0.1))
        elif self.blur_us <= 0:
            self.blur_us = _USUAL_DUMP_US if dumps[0] else UNTIMED
        if not self._dumped_us:
            lengths[0] = self.blur_us if self.blur_us > 0 else _USUAL_DUMP_US
        self._dumped_us = int(dumps[-1])

        for stream, rows in operations.items():
            dump = np.maximum.accumulate(np.searchsorted(dumps, rows.logged_us, "right") - 1)
            last = rows.sequence[np.searchsorted(dump, dump, "right") - 1]
            earlier = np.append(self._sequences.get(stream, rows.sequence[0] - 1), rows.sequence)
            before = earlier[np.searchsorted(dump, dump)]
            early_us = (last - rows.sequence) / (last - before) * np.maximum(lengths[dump], 0)
            rows.ended_us[:] = dumps[dump] - early_us.astype(np.int64)


def by_process(operations: Operations) -> dict[Process, Operations]:
    own: defaultdict[Process, dict[Stream, Rows]] = defaultdict(dict)
    for stream, rows in operations.items():
        own[stream.process][stream] = rows
    return dict(own)


def sum_by_step(operations: Operations) -> Iterator[tuple[Process, ProcessSums]]:
    """Of one attempt's whole logs. A process at a time, since all together are as big as those."""
    logs = by_process(operations)
    with ThreadPoolExecutor(2) as threads:  # numpy lets go of the interpreter half of the time
        each = threads.map(lambda own: StepSummer().add(own, complete=True), logs.values())
        yield from ((process, sums) for process, sums in zip(logs, each, strict=True) if sums)
