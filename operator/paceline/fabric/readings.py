"""Turns the agents' probes into one reading of each path, for a pair of nodes or for many."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from statistics import median_high, median_low

from paceline.wire.paths import PathReport, ProbeResult

# A link that carries this share of what trains get through it makes its own delay and loss.
_LOADED = 0.75
# But load drops more than a few packets only from a queue that never empties.
_LOSS_IN_BURSTS, _STANDING_QUEUE_MS = 0.05, 1.0

Pair = tuple[str, str]
"""Two nodes, in order of name."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Each figure has two forms, so that a path at its best can be set against another's worse."""

    sent: int = 1
    lost: int = 0
    marked: int = 0
    dead: bool = False
    least_rtt_ms: float = 0.0
    rtt_ms: float = inf
    most_mbps: float = inf
    """Infinite unless the path itself held the trains back."""
    rate_mbps: float = 0.0
    least_mbps: float = 0.0

    @property
    def answered(self) -> bool:
        """A path is not called dead before it has lost several probes."""
        return not self.dead and self.rtt_ms < inf

    @property
    def loss(self) -> float:
        return self.lost / self.sent

    @property
    def marks(self) -> float:
        return self.marked / self.sent


Readings = Mapping[Pair, Mapping[str, Reading]]
"""By pair of nodes, then by path. Every pair has every path."""


def read_pairs(reports: Mapping[str, PathReport], paths: Sequence[str]) -> Readings:
    results: defaultdict[Pair, defaultdict[str, list[ProbeResult]]]
    results = defaultdict(lambda: defaultdict(list))
    busiest_mbps: defaultdict[tuple[str, str], float] = defaultdict(float)
    for node, report in reports.items():
        for load in report.loads:
            busiest_mbps[node, load.path] = max(load.sent_mbps, load.received_mbps)
        for result in report.probes:
            if result.sent > 0:
                results[min(node, result.peer), max(node, result.peer)][result.path].append(result)
    return {
        pair: {
            path: _both_ways(by_path[path], max(busiest_mbps[node, path] for node in pair))
            for path in paths
        }
        for pair, by_path in sorted(results.items())
        if all(path in by_path for path in paths)
    }


def unmarked(readings: Readings) -> Readings:
    return {
        pair: {path: replace(reading, marked=0) for path, reading in paths.items()}
        for pair, paths in readings.items()
    }


def pool(pairs: Iterable[Mapping[str, Reading]]) -> dict[str, Reading]:
    """What most of the pairs find of each path. A tie counts for the path."""
    if len(rows := list(pairs)) == 1:
        return dict(rows[0])
    return {path: _most([row[path] for row in rows]) for path in (rows[0] if rows else ())}


def _both_ways(results: Collection[ProbeResult], load_mbps: float) -> Reading:
    trains = [result.trains_mbps for result in results if result.trains_mbps]
    reading = Reading(
        sent=sum(result.sent for result in results),
        lost=sum(result.lost for result in results),
        marked=sum(result.marked for result in results),
        dead=all(result.dead for result in results),
        least_rtt_ms=min(result.least_rtt_ms or 0.0 for result in results),
        rtt_ms=min(result.rtt_ms or inf for result in results),
        most_mbps=min(
            (max(r.trains_mbps, default=inf) for r in results if r.held_back), default=inf
        ),
        rate_mbps=min(map(median_low, trains), default=0.0),
        least_mbps=min(map(min, trains), default=0.0),
    )
    loaded = not reading.dead and load_mbps >= _LOADED * reading.least_mbps > 0
    return _without_own_queue(reading) if loaded else reading


def _without_own_queue(reading: Reading) -> Reading:
    by_load = reading.loss < _LOSS_IN_BURSTS or reading.least_rtt_ms >= _STANDING_QUEUE_MS
    return replace(reading, lost=0 if by_load else reading.lost, least_rtt_ms=0.0)


def _most(readings: Sequence[Reading]) -> Reading:
    def widespread(count: Callable[[Reading], int]) -> int:
        counts = list(map(count, readings))
        return sum(counts) if median_low(counts) else 0

    return Reading(
        sent=sum(reading.sent for reading in readings),
        lost=widespread(lambda reading: reading.lost),
        marked=widespread(lambda reading: reading.marked),
        dead=median_low(reading.dead for reading in readings),
        least_rtt_ms=median_low(reading.least_rtt_ms for reading in readings),
        rtt_ms=median_low(reading.rtt_ms for reading in readings),
        most_mbps=median_high(reading.most_mbps for reading in readings),
        rate_mbps=median_high(reading.rate_mbps for reading in readings),
        least_mbps=median_high(reading.least_mbps for reading in readings),
    )
