"""One attempt of a job as the detector sees it: time in each operation, by process and step."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from paceline.telemetry.nccl.cadence import dump_interval_us, find_cadence
from paceline.telemetry.nccl.exchanges import Exchanges, line_up
from paceline.telemetry.nccl.operations import (
    Flags,
    Floats,
    Integers,
    LogFormat,
    Operations,
    Process,
    Rows,
    Stream,
)

_SIZE_CLASSES_PER_DOUBLING = 8
_STRAY_LOSSES = 0.2


@dataclass(frozen=True, kw_only=True)
class OperationSeries:
    """One operation, of about one size, among the same processes. Times are for a whole step."""

    group: tuple[str | int, ...]
    """The communicator; for transfers, with the two ranks."""
    operation: str
    size_bytes: int
    ranks: int
    nodes: int
    members: Integers
    """Processes, in ring order; for a transfer, the sender first."""
    member_ranks: Integers
    per_step: float
    time_ms: Floats
    """By member and step; NaN where nothing was logged."""
    finish_ms: Floats
    """The same, for when each ended an operation, clock differences included. It may be empty."""
    transfer_ms: Floats
    whole: Floats
    """By step, the share of its operations that every rank logged."""

    @property
    def is_p2p(self) -> bool:
        return self.operation == "Send"

    @property
    def kind(self) -> str:
        """Series of one kind should take equally long."""
        size_class = int(_size_classes(np.array(self.size_bytes)))
        size = float(f"{2 ** (size_class / _SIZE_CLASSES_PER_DOUBLING):.3g}")
        return f"{self.operation} of {size:.0f} B, {self.ranks} ranks on {self.nodes} nodes"


@dataclass(frozen=True, kw_only=True)
class Timeline:
    processes: tuple[Process, ...]
    series: tuple[OperationSeries, ...]
    steps: Integers
    """The number of each column. Steps of which nothing was logged are left out."""
    began_us: Floats
    ended_us: Floats
    """Both interpolated between dumps."""
    clock_steps: Floats
    clock_us: Integers
    """Steps done and the time then, at moments far enough apart to measure a step by."""
    dump_interval_ms: float
    """Infinite if all was written at once, and so tells no time."""
    steps_per_column: int
    """More than 1 if the plugin kept only some operations."""
    logs_transfers: bool
    """False for plugins before 2.30, where time in Send and Recv goes unseen."""

    @property
    def tells_time(self) -> bool:
        return len(self.clock_us) > 1 and math.isfinite(self.dump_interval_ms)


def build_timeline(operations: Operations) -> Timeline | None:
    """None if no operation repeats often enough to tell steps by."""
    by_process: defaultdict[Process, dict[Stream, Rows]] = defaultdict(dict)
    for stream, rows in operations.items():
        if stream.source is LogFormat.LOG:
            by_process[stream.process][stream] = rows
    periods: dict[tuple[str, ...], int] = {}
    found = {process: find_cadence(own, periods) for process, own in by_process.items()}
    cadences = {process: cadence for process, cadence in found.items() if cadence}
    if not cadences:
        return None
    slowest = max(cadences.values(), key=lambda cadence: cadence.step_us)
    cadences = {process: cadence.slowed_to(slowest) for process, cadence in cadences.items()}
    beat = max(cadences.values(), key=lambda cadence: cadence.steps)
    width = max(1, math.ceil(beat.stride / beat.per_step - _STRAY_LOSSES))

    placed = []
    for exchanges in line_up(operations):
        if timed := [stream for stream in exchanges.streams if stream.process in cadences]:
            stream = max(timed, key=lambda stream: len(operations[stream]))
            steps, rate = cadences[stream.process].steps_of(operations[stream], exchanges.ordinals)
            placed.append((exchanges, np.maximum(steps, 0) // width, rate))
    if not placed:
        return None

    columns = np.unique(np.concatenate([np.unique(slots) for _, slots, _ in placed]))
    index = {process: number for number, process in enumerate(sorted(by_process))}
    series = [
        each
        for exchanges, slots, rate in placed
        for each in _series(exchanges, np.searchsorted(columns, slots), len(columns), rate, index)
    ]
    steps, interval_us = columns * width, dump_interval_us(by_process[next(iter(cadences))])
    clock_steps, clock_us = beat.readings(interval_us)
    return Timeline(
        processes=tuple(index),
        series=tuple(series),
        steps=steps,
        began_us=beat.time_at(steps),
        ended_us=beat.time_at(steps + width),
        clock_steps=clock_steps,
        clock_us=clock_us,
        dump_interval_ms=interval_us / 1000,
        steps_per_column=width,
        logs_transfers=any(stream.name for stream in operations),
    )


def common_part(timeline: Timeline) -> Timeline:
    """The steps that every process has logged. Live, their latest dumps come at different times."""
    logged = np.zeros((len(timeline.processes), len(timeline.steps)), bool)
    for series in timeline.series:
        logged[series.members] |= ~np.isnan(series.time_ms)
    logged = logged[logged.any(axis=1)]
    # The last step may be only partly there.
    stop = len(timeline.steps) - 1 - logged[:, ::-1].argmax(axis=1).max()
    kept = slice(logged.argmax(axis=1).max(), stop)
    fields = "time_ms", "finish_ms", "transfer_ms", "whole"
    common = (
        replace(each, **{name: getattr(each, name)[..., kept] for name in fields})
        for each in timeline.series
    )
    return replace(
        timeline,
        series=tuple(common),
        steps=timeline.steps[kept],
        began_us=timeline.began_us[kept],
        ended_us=timeline.ended_us[kept],
    )


def _series(
    exchanges: Exchanges, columns: Integers, width: int, rate: float, index: dict[Process, int]
) -> Iterator[OperationSeries]:
    """A step's time is its mean operation's times the usual count, so a lost record costs none."""
    streams, classes = exchanges.streams, _size_classes(exchanges.size_bytes)
    first, logged = streams[0], np.bincount(columns, minlength=width)
    group: tuple[str | int, ...] = (first.communicator,)
    ranks, nodes = first.ranks, first.nodes
    if first.is_p2p:
        group += tuple(sorted((first.rank, first.peer)))
        ranks, nodes = 2, len({stream.host for stream in streams})

    for size_class in np.unique(classes):
        chosen = np.flatnonzero(classes == size_class)
        chosen = chosen[np.argsort(columns[chosen], kind="stable")]
        present, starts, counts = np.unique(columns[chosen], return_index=True, return_counts=True)
        per_step = rate * float(np.median(counts / logged[present]))

        rows = exchanges.duration_ms, exchanges.finish_ms, exchanges.transfer_ms, exchanges.whole
        time_ms, finish_ms, transfer_ms, whole = (
            _by_column(values[..., chosen], present, starts, width) for values in rows
        )
        yield OperationSeries(
            group=group,
            operation="Send" if first.is_p2p else first.operation,
            size_bytes=int(exchanges.size_bytes[chosen[0]]),
            ranks=ranks,
            nodes=nodes,
            members=np.array([index[stream.process] for stream in streams]),
            member_ranks=np.array([stream.rank for stream in streams]),
            per_step=per_step,
            time_ms=time_ms * per_step,
            finish_ms=finish_ms,
            transfer_ms=transfer_ms * per_step,
            whole=whole,
        )


def _by_column(values: Floats | Flags, present: Integers, starts: Integers, width: int) -> Floats:
    """The mean of each run of values, put in its column."""
    means = np.full((*values.shape[:-1], width), np.nan, np.float32)
    if len(starts) == values.shape[-1]:
        means[..., present] = values
    elif values.size:
        known = ~np.isnan(values)
        sums = np.add.reduceat(np.where(known, values, 0), starts, axis=-1, dtype=np.float32)
        with np.errstate(invalid="ignore"):
            means[..., present] = sums / np.add.reduceat(known, starts, axis=-1, dtype=np.float32)
    return means


def _size_classes(size_bytes: Integers) -> Integers:
    doublings = np.log2(np.maximum(size_bytes, 1))
    return np.asarray(np.rint(doublings * _SIZE_CLASSES_PER_DOUBLING), np.int64)
