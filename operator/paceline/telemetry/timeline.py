"""One attempt of a job as the detector sees it: time in each operation, by process and step."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from paceline.telemetry.nccl.operations import Flags, Floats, Integers, Process, Stream
from paceline.telemetry.sums import UNTIMED, JobSums, Steps, Sums, size_classes
from paceline.wire.records import TRANSFERS

_LEAST_DUMPS, _NEARLY_WHOLE = 4, 0.85
_PIPELINE_STREAMS, _REGULAR, _MOSTLY_PERCENT, _LOSSY_PERCENT = 4, 0.6, 60, 20

Group = tuple[str | int, ...]
"""A communicator; for transfers, with the two ranks."""

_Member = tuple[Stream, Sums, Integers]
"""With the column of each row."""


@dataclass(frozen=True, kw_only=True)
class OperationSeries:
    """One operation, of about one size, among the same processes.

    Times are by member and step, and NaN where nothing was logged.
    """

    group: Group
    operation: str
    size_bytes: int
    ranks: int
    nodes: int
    members: Integers
    """Processes, in rank order; for a transfer, the sender first."""
    per_step: float
    time_ms: Floats
    """The mean one's time, times `per_step`, so that a lost record costs nothing."""
    least_ms: Floats
    """Likewise for the quickest one."""
    most_ms: Floats
    """The longest one's own time."""
    sample_ms: Floats
    sample_ended_ms: Floats
    """After the first member's ended, clock differences included."""

    @property
    def is_p2p(self) -> bool:
        return self.operation == "Send"

    @property
    def is_wait(self) -> bool:
        """The library times how long a rank waits. Inspector times the operation itself."""
        return not self.nodes

    @property
    def whole(self) -> bool:
        """Whether every rank has a log."""
        return len(self.members) == self.ranks

    @property
    def kind(self) -> str:
        """Series of one kind should take equally long."""
        size = float(f"{self.size_bytes:.2g}")
        return f"{self.operation} of {size:.0f} B, {self.ranks} ranks on {self.nodes} nodes"


@dataclass(frozen=True, kw_only=True)
class Timeline:
    processes: tuple[Process, ...]
    series: tuple[OperationSeries, ...]
    cadence: str
    steps: Integers
    """The number of each column. Steps of which nothing was logged are left out."""
    step_ms: Floats
    """NaN where it is unknown."""
    ended_us: Floats
    blur_ms: float
    """How far off a step's end may be. Infinite if the logs tell no time."""
    gap_ms: Floats
    gap_before: Floats
    busy_ms: Floats
    unlogged_percent: Floats
    """By process and step, as in `Steps`."""

    def exchanges_with_many(self, member: int) -> bool:
        """As experts do. All such transfers of a rank end together, unlike a pipeline's."""
        return self._transfers_of[member] > _PIPELINE_STREAMS

    @cached_property
    def _transfers_of(self) -> Counter[int]:
        return Counter(
            m for series in self.series if series.is_p2p for m in series.members.tolist()
        )

    @property
    def tells_time(self) -> bool:
        """Plain logs tell it only at each dump, and so not until there have been several."""
        return bool(np.nansum(self.step_ms) > _LEAST_DUMPS * self.blur_ms)

    @cached_property
    def groups(self) -> dict[Group, list[OperationSeries]]:
        groups = defaultdict(list)
        for series in self.series:
            groups[series.group].append(series)
        return dict(groups)

    @cached_property
    def has_pipeline(self) -> bool:
        return any(
            series.operation == TRANSFERS
            or (series.is_p2p and not self.exchanges_with_many(series.members[0]))
            for series in self.series
        )

    @cached_property
    def roles(self) -> list[frozenset[object]]:
        """Each process's part in the job: its kinds of operation, and its place in a pipeline."""
        roles: list[set[tuple[object, ...]]] = [set() for _ in self.processes]
        for series in self.series:
            for position, member in enumerate(series.members.tolist()):
                part = (
                    (series.group[1:], position)
                    if series.is_p2p
                    else (series.operation, series.ranks)
                )
                roles[member].add((*part, position) if series.operation == TRANSFERS else part)
        # Experts exchange tokens with all their peers, so their places in that mean nothing.
        for member, role in enumerate(roles):
            if self.exchanges_with_many(member):
                roles[member] = {part for part in role if isinstance(part[0], str)}
        return list(map(frozenset, roles))

    @cached_property
    def like_groups(self) -> list[Integers]:
        """The members of each communicator that have the same role."""
        found: list[Integers] = []
        for members in self.communicators:
            alike = defaultdict(list)
            for member in members.tolist():
                alike[self.roles[member]].append(member)
            found += (np.array(peers) for peers in alike.values() if len(peers) > 1)
        return found

    @cached_property
    def communicators(self) -> list[Integers]:
        """The members of each that runs collectives, and not only at the start."""
        collective = (
            group
            for group in self.groups.values()
            if not group[0].is_p2p and any(np.isfinite(s.time_ms[:, 2:]).any() for s in group)
        )
        return [np.unique(np.concatenate([s.members for s in group])) for group in collective]

    def spans_hosts(self, members: Integers) -> bool:
        return len({self.processes[member].host for member in members}) > 1

    @cached_property
    def lossy(self) -> Flags:
        """By process and step, whether more is missing than what is too small to be logged."""
        usual = np.nanmin(self.unlogged_percent, axis=1, initial=100, keepdims=True)
        return np.asarray(self.unlogged_percent > usual + _LOSSY_PERCENT)

    @cached_property
    def logged(self) -> Floats:
        """By process and step, the share of its usual operations' kinds that is there."""
        present, usual, most_often = np.zeros((3, len(self.processes), len(self.steps)))
        known = [~np.isnan(series.time_ms) for series in self.series]
        for series, there in zip(self.series, known, strict=True):
            most_often[series.members] = np.maximum(most_often[series.members], there.mean())
        for series, there in zip(self.series, known, strict=True):
            # One that comes only every few steps, as for logging, is not missing from the others.
            regular = there.mean() >= _REGULAR * most_often[series.members]
            present[series.members] += there & regular
            usual[series.members] += regular
        share = present / np.maximum(usual, 1)
        return np.where(self.unlogged_percent > _MOSTLY_PERCENT, share / 2, share)

    @cached_property
    def has_gaps(self) -> bool:
        return bool(self.logged.mean() < _NEARLY_WHOLE)


def build_timeline(sums: JobSums, common: bool = False) -> Timeline | None:
    """With `common`, it ends at the last step that all processes have reported."""
    if not sums:
        return None
    processes = tuple(sorted(sums))
    paces = {process: _pace_us(sums[process].steps) for process in processes}
    slowest = max(processes, key=paces.__getitem__)
    # A stage that only sends and receives may repeat itself with every microbatch.
    merged = {
        p: max(1, round(paces[slowest] / paces[p]))
        if paces[p] and sums[p].cadence != sums[slowest].cadence
        else 1
        for p in processes
    }
    numbers = {p: sums[p].steps.number // merged[p] for p in processes}
    steps = np.unique(np.concatenate(list(numbers.values())))
    if common:
        steps = steps[
            steps <= min((sums[p].steps.number[-1] + 1) // merged[p] - 1 for p in processes)
        ]
    if not steps.size:
        return None

    facts = np.full((Steps.COLUMNS, len(processes), len(steps) + 1), np.nan)
    together: defaultdict[tuple[object, ...], dict[int, _Member]] = defaultdict(dict)
    for index, process in enumerate(processes):
        if merged[process] == 1:
            facts[:, index, np.searchsorted(steps, numbers[process])] = sums[process].steps.table
        for stream, own in sums[process].streams.items():
            columns = np.searchsorted(steps, own.step // merged[process])
            if stream.is_p2p:
                receives = stream.operation == "Recv"
                ends = (stream.peer, stream.rank) if receives else (stream.rank, stream.peer)
                together[stream.communicator, ends][receives] = stream, own, columns
            else:
                classes = size_classes(own.size_bytes)
                for each in np.unique(classes).tolist():
                    member = stream, Sums(own.table[:, classes == each]), columns[classes == each]
                    together[stream.communicator, stream.operation, each][stream.rank] = member

    index_of = {process: index for index, process in enumerate(processes)}
    _, duration_us, ended_us, blur_us, gap_us, gap_before, busy_us, _, unlogged = facts[..., :-1]
    found = (
        _series([by_rank[r] for r in sorted(by_rank)], index_of, len(steps))
        for by_rank in together.values()
    )
    untimed = np.nanmin(blur_us, initial=0) == UNTIMED
    return Timeline(
        processes=processes,
        series=tuple(filter(None, found)),
        cadence=sums[slowest].cadence,
        steps=steps,
        step_ms=_mean_of_known(np.where((duration_us > 0) & ~untimed, duration_us / 1000, np.nan)),
        ended_us=_mean_of_known(ended_us),
        blur_ms=np.inf if untimed else float(np.nanmax(blur_us, initial=0)) / 1000,
        gap_ms=gap_us / 1000,
        gap_before=gap_before,
        busy_ms=busy_us / 1000,
        unlogged_percent=unlogged,
    )


def _pace_us(steps: Steps) -> float:
    known = steps.duration_us[steps.duration_us > 0]
    return float(known.mean()) if known.size else 0.0


def _mean_of_known(values: Floats) -> Floats:
    """Processes dump at different moments, so together they tell the time better than any one."""
    known = np.count_nonzero(~np.isnan(values), axis=0)
    return np.asarray(np.nansum(values, axis=0) / np.where(known, known, np.nan))


def _series(
    members: list[_Member], index_of: dict[Process, int], width: int
) -> OperationSeries | None:
    # The last column takes the steps that are beyond the timeline's end.
    shape, rows = (
        (len(members), width + 1),
        Sums(np.concatenate([own.table for _, own, _ in members], axis=1)),
    )
    cells = np.concatenate(
        [columns + position * (width + 1) for position, (_, _, columns) in enumerate(members)]
    )

    def summed(values: Integers) -> Floats:
        return np.bincount(cells, values, shape[0] * shape[1]).reshape(shape)[:, :-1].astype(float)

    def first(values: Integers) -> Floats:
        table = np.full(shape[0] * shape[1], np.nan)
        table[cells[::-1]] = values[::-1]
        return np.asarray(table.reshape(shape)[:, :-1] / 1000)

    counts = summed(rows.count)
    if not counts.any():
        return None
    per_step, stream = float(np.median(counts[counts > 0])), members[0][0]
    ended_ms = first(np.where(rows.sample_ended_us, rows.sample_ended_us, np.nan))
    group: Group = (stream.communicator,)
    ranks, nodes = stream.ranks, stream.nodes
    if stream.is_p2p:
        group += tuple(sorted((stream.rank, stream.peer)))
        ranks, nodes = 2, len({stream.host for stream, _, _ in members})
    return OperationSeries(
        group=group,
        operation="Send" if stream.is_p2p else stream.operation,
        size_bytes=int(np.median(rows.size_bytes)),
        ranks=ranks,
        nodes=nodes,
        members=np.array([index_of[stream.process] for stream, _, _ in members]),
        per_step=per_step,
        time_ms=summed(rows.total_us) / np.where(counts, counts, np.nan) * per_step / 1000,
        least_ms=first(np.where(rows.least_us < 0, np.nan, rows.least_us)) * per_step,
        most_ms=first(rows.most_us),
        sample_ms=first(rows.sample_us),
        sample_ended_ms=ended_ms - ended_ms[0],
    )
