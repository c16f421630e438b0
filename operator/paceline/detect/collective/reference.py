"""What each operation takes when the job is healthy.

It is learned from the job's best steps. A fault may be in those too, so ranks and communicators
are then compared with their like, and with what was stored before.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from paceline.detect.collective.ring import slow_edge
from paceline.detect.collective.series import (
    noise,
    ranked,
    reference_error,
    rolling,
    typical,
    zeroed,
)
from paceline.telemetry.nccl.operations import Flags, Floats
from paceline.telemetry.nccl.timeline import Timeline

_COMPARABLE_STEPS = 8
# Times the usual. Transfers share kernels in ways that differ from stage to stage.
_ODD_COLLECTIVE, _ODD_TRANSFER = 1.5, 5.0
_COST_OF_A_BREAK = 1.5
"""A slow link costs from one to two times the break that it makes in a ring."""
_ODD_AGAINST_STORED = 1.1


@dataclass(frozen=True, kw_only=True)
class Reference:
    steps: int
    """How many it was learned from."""
    step_ms: float
    time_ms: list[Floats]
    transfer_ms: list[float]
    """Both by meeting."""
    standing_wait_ms: Floats
    """By process, what it spends even in the best steps on ranks that are always late."""


def learn_reference(timeline: Timeline, share: float, stored: Mapping[str, float]) -> Reference:
    """`stored` has the healthy time of one operation of each kind, where that is known."""
    unusual = excess_ms(timeline, [ranked(meeting.time_ms, 0.2) for meeting in timeline.meetings])
    level = unusual.mean(axis=0)
    best = _best_steps(level, share * _step_ms(timeline, level, level <= typical(level)))
    times = [typical(meeting.time_ms[:, best]) for meeting in timeline.meetings]
    all_wait = ranked(unusual, 0.5, axis=0)
    in_operations_ms = float(typical(_totals(timeline, times)))
    step_ms = _step_ms(timeline, all_wait - typical(all_wait[best]), best)
    step_ms = max(step_ms, in_operations_ms / 2) if step_ms else 2 * in_operations_ms
    observed = [float(typical(meeting.transfer_ms[best])) for meeting in timeline.meetings]
    comparable = int(best.sum()) >= _COMPARABLE_STEPS

    lateness: Floats = np.zeros(len(timeline.processes))
    transfers = _healthy_transfers(timeline, observed, stored, compare=comparable)
    if comparable:
        sigma = noise(unusual - ranked(unusual, 0.5, axis=0))
        doubt_ms = 2 * reference_error(sigma, int(best.sum()))
        lateness = _standing_lateness(timeline, times)
        lateness[lateness < max(share * step_ms, doubt_ms)] = 0
        least_ms = max(share * step_ms, _COST_OF_A_BREAK * doubt_ms)
        by_ring = _less_standing_ring_faults(timeline, times, observed, least_ms)
        transfers = list(map(min, transfers, by_ring))
    transfers = _where_it_matters(timeline, observed, transfers, share * step_ms / 2)
    slow_ms = np.zeros(len(timeline.processes))
    for number, meeting in enumerate(timeline.meetings):
        if transfers[number] < observed[number]:
            slow_ms[meeting.members] += observed[number] - transfers[number]
    ordinary = _flatten_slow_rings(times, observed, transfers)

    lost_ms = float(lateness.max() + slow_ms.max())
    return Reference(
        steps=int(best.sum()),
        step_ms=max(step_ms - lost_ms, 0.05 * step_ms),
        time_ms=ordinary,
        transfer_ms=transfers,
        standing_wait_ms=lost_ms
        - lateness
        + _totals(timeline, ordinary)
        - _totals(timeline, times),
    )


def excess_ms(timeline: Timeline, usual: list[Floats]) -> Floats:
    """By process and step, the time in operations beyond the usual."""
    excess = np.zeros((len(timeline.processes), len(timeline.steps)), np.float32)
    for meeting, usual_ms in zip(timeline.meetings, usual, strict=True):
        excess[meeting.members] += zeroed(meeting.time_ms - usual_ms[:, None])
    return excess


def _step_ms(timeline: Timeline, waiting_ms: Floats, best: Flags) -> float:
    """The length of the best steps; 0 if the log tells no time.

    One dump may cover steps of both sorts, so the extra waiting in them is taken off.
    """
    if not timeline.tells_time:
        return 0.0
    edges = np.append(timeline.steps, timeline.steps[-1] + timeline.steps_per_column)

    def mean_between_readings(values: Floats | Flags) -> Floats:
        totals = np.append(0, np.cumsum(values * np.diff(edges)))
        return np.asarray(np.diff(np.interp(timeline.clock_steps, edges, totals)) / steps)

    steps = np.maximum(np.diff(timeline.clock_steps), 1e-9)
    lengths = np.diff(timeline.clock_us) / 1000 / steps - mean_between_readings(waiting_ms)
    purely_best = mean_between_readings(best) > 0.9
    return max(0.0, float(typical(lengths[purely_best] if purely_best.sum() > 2 else lengths)))


def _best_steps(level: Floats, tolerated_ms: float) -> Flags:
    window = int(np.clip(len(level) // 4, 1, _COMPARABLE_STEPS))
    smoothed = rolling(np.pad(level, 1, mode="edge"), 3, 0.5)
    tolerance = tolerated_ms / 2 + 2 * noise(level)
    best = smoothed <= max(rolling(level, window, 0.5).min(), smoothed.min()) + tolerance
    return np.asarray(best)


def _totals(timeline: Timeline, times: list[Floats]) -> Floats:
    totals = np.zeros(len(timeline.processes))
    for meeting, time_ms in zip(timeline.meetings, times, strict=True):
        present = np.count_nonzero(~np.isnan(meeting.whole)) / len(meeting.whole)
        totals[meeting.members] += zeroed(time_ms) * present
    return totals


def _standing_lateness(timeline: Timeline, times: list[Floats]) -> Floats:
    """A rank counts as late only against every group of its like on other hosts.

    A heavy pipeline stage is as busy as its replicas, and so is not late.
    """
    totals, kinds = _totals(timeline, times), defaultdict(set)
    groups = {}
    for meeting in timeline.meetings:
        if not meeting.is_p2p and np.nanmean(zeroed(meeting.whole)) > 0.25:
            groups[meeting.group] = meeting.members
            for member in meeting.members.tolist():
                kinds[member].add((meeting.operation, meeting.ranks))

    lateness = np.full(len(totals), np.nan)
    for members in groups.values():
        alike = defaultdict(list)
        for member in members.tolist():
            alike[frozenset(kinds[member])].append(member)
        for peers in alike.values():
            if len({timeline.processes[peer].host for peer in peers}) > 1:
                lateness[peers] = np.fmin(
                    lateness[peers], ranked(totals[peers], 0.5) - totals[peers]
                )
    return np.maximum(zeroed(lateness), 0)


def _healthy_transfers(
    timeline: Timeline, observed: list[float], stored: Mapping[str, float], *, compare: bool
) -> list[float]:
    by_kind = defaultdict(list)
    for number, meeting in enumerate(timeline.meetings):
        if zeroed(meeting.whole).mean() > 0.25:
            by_kind[meeting.kind].append(number)

    healthy = list(observed)
    for kind, numbers in by_kind.items():
        each = np.array([observed[n] / timeline.meetings[n].per_step for n in numbers])
        usual = float(typical(each))
        odd = _ODD_TRANSFER if timeline.meetings[numbers[0]].is_p2p else _ODD_COLLECTIVE
        for number, ms in zip(numbers, each, strict=True):
            if ms > _ODD_AGAINST_STORED * stored.get(kind, np.inf):
                healthy[number] = stored[kind] * timeline.meetings[number].per_step
            elif compare and ms > odd * usual:
                healthy[number] = usual * timeline.meetings[number].per_step
    return healthy


def _less_standing_ring_faults(
    timeline: Timeline, times: list[Floats], observed: list[float], least_ms: float
) -> list[float]:
    """A ring with none of its kind to compare with still shows a slow link, as a break in it."""
    rings = defaultdict(list)
    for number, meeting in enumerate(timeline.meetings):
        if not meeting.is_p2p and meeting.nodes > 2:
            rings[meeting.group].append(number)

    healthy = list(observed)
    for numbers in rings.values():
        edge = slow_edge(timeline, [(timeline.meetings[n], times[n]) for n in numbers])
        if edge and edge.witnesses > 1 and (cost_ms := _COST_OF_A_BREAK * edge.jump_ms) >= least_ms:
            total = sum(observed[n] for n in numbers if not np.isnan(observed[n]))
            for number in numbers:
                healthy[number] *= max(0.1, 1 - cost_ms / max(total, cost_ms))
    return healthy


def _where_it_matters(
    timeline: Timeline, observed: list[float], healthy: list[float], least_ms: float
) -> list[float]:
    """Communicators differ a little anyway."""
    differences: defaultdict[object, float] = defaultdict(float)
    for meeting, seen, ms in zip(timeline.meetings, observed, healthy, strict=True):
        differences[meeting.group] += seen - ms if ms < seen else 0
    return [
        ms if differences[meeting.group] >= least_ms else seen
        for meeting, seen, ms in zip(timeline.meetings, observed, healthy, strict=True)
    ]


def _flatten_slow_rings(
    times: list[Floats], observed: list[float], transfers: list[float]
) -> list[Floats]:
    """Where the best steps were slow, how their ranks differed is the fault's doing too."""
    return [
        np.full_like(time_ms, healthy) if healthy < seen else time_ms
        for time_ms, seen, healthy in zip(times, observed, transfers, strict=True)
    ]
