"""Finds faults that even a job's best steps have, by comparing its parts with their like."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from paceline.detect.collective.ring import slow_edge
from paceline.detect.collective.series import (
    ranked,
    typical,
    zeroed,
)
from paceline.telemetry.nccl.operations import Floats
from paceline.telemetry.nccl.timeline import Timeline

# Times the usual. Transfers share kernels in ways that differ from stage to stage.
_ODD_COLLECTIVE, _ODD_TRANSFER = 1.5, 5.0
COST_OF_A_BREAK = 1.5
"""A slow link costs from one to two times the break that it makes in a ring."""
_ODD_AGAINST_STORED = 1.1


def total_ms(timeline: Timeline, times: list[Floats]) -> Floats:
    totals = np.zeros(len(timeline.processes))
    for series, time_ms in zip(timeline.series, times, strict=True):
        present = np.count_nonzero(~np.isnan(series.whole)) / len(series.whole)
        totals[series.members] += zeroed(time_ms) * present
    return totals


def lateness(timeline: Timeline, times: list[Floats]) -> Floats:
    """A rank counts as late only against every group of its like on other hosts.

    A heavy pipeline stage is as busy as its replicas, and so is not late.
    """
    totals, kinds = total_ms(timeline, times), defaultdict(set)
    groups = {}
    for series in timeline.series:
        if not series.is_p2p and np.nanmean(zeroed(series.whole)) > 0.25:
            groups[series.group] = series.members
            for member in series.members.tolist():
                kinds[member].add((series.operation, series.ranks))

    late = np.full(len(totals), np.nan)
    for members in groups.values():
        alike = defaultdict(list)
        for member in members.tolist():
            alike[frozenset(kinds[member])].append(member)
        for peers in alike.values():
            if len({timeline.processes[peer].host for peer in peers}) > 1:
                late[peers] = np.fmin(late[peers], ranked(totals[peers], 0.5) - totals[peers])
    return np.maximum(zeroed(late), 0)


def healthy_transfers(
    timeline: Timeline, observed: list[float], stored: Mapping[str, float], *, compare: bool
) -> list[float]:
    by_kind = defaultdict(list)
    for number, series in enumerate(timeline.series):
        if zeroed(series.whole).mean() > 0.25:
            by_kind[series.kind].append(number)

    healthy = list(observed)
    for kind, numbers in by_kind.items():
        each = np.array([observed[n] / timeline.series[n].per_step for n in numbers])
        usual = float(typical(each))
        odd = _ODD_TRANSFER if timeline.series[numbers[0]].is_p2p else _ODD_COLLECTIVE
        for number, ms in zip(numbers, each, strict=True):
            if ms > _ODD_AGAINST_STORED * stored.get(kind, np.inf):
                healthy[number] = stored[kind] * timeline.series[number].per_step
            elif compare and ms > odd * usual:
                healthy[number] = usual * timeline.series[number].per_step
    return healthy


def less_ring_faults(
    timeline: Timeline, times: list[Floats], observed: list[float], least_ms: float
) -> list[float]:
    """A ring with none of its kind to compare with still shows a slow link, as a break in it."""
    rings = defaultdict(list)
    for number, series in enumerate(timeline.series):
        if not series.is_p2p and series.nodes > 2:
            rings[series.group].append(number)

    healthy = list(observed)
    for numbers in rings.values():
        edge = slow_edge(timeline, [(timeline.series[n], times[n]) for n in numbers])
        if edge and edge.witnesses > 1 and (cost_ms := COST_OF_A_BREAK * edge.jump_ms) >= least_ms:
            total = sum(observed[n] for n in numbers if not np.isnan(observed[n]))
            for number in numbers:
                healthy[number] *= max(0.1, 1 - cost_ms / max(total, cost_ms))
    return healthy


def where_it_matters(
    timeline: Timeline, observed: list[float], healthy: list[float], least_ms: float
) -> list[float]:
    """Communicators differ a little anyway."""
    differences: defaultdict[object, float] = defaultdict(float)
    for series, seen, ms in zip(timeline.series, observed, healthy, strict=True):
        differences[series.group] += seen - ms if ms < seen else 0
    return [
        ms if differences[series.group] >= least_ms else seen
        for series, seen, ms in zip(timeline.series, observed, healthy, strict=True)
    ]


def flatten_slow_rings(
    times: list[Floats], observed: list[float], transfers: list[float]
) -> list[Floats]:
    """Where the best steps were slow, how their ranks differed is the fault's doing too."""
    return [
        np.full_like(time_ms, healthy) if healthy < seen else time_ms
        for time_ms, seen, healthy in zip(times, observed, transfers, strict=True)
    ]
