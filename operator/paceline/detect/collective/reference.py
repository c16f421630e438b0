"""What each operation takes when the job is healthy.

It is learned from the job's best steps. A fault may be in those too, so ranks and communicators
are then compared with their like, and with what was stored before.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from paceline.detect.collective import peer_comparison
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


@dataclass(frozen=True, kw_only=True)
class Reference:
    steps: int
    """How many it was learned from."""
    step_ms: float
    time_ms: list[Floats]
    transfer_ms: list[float]
    """Both by series."""
    constant_wait_ms: Floats
    """By process, what it spends even in the best steps on ranks that are always late."""


def learn_reference(timeline: Timeline, share: float, stored: Mapping[str, float]) -> Reference:
    """`stored` has the healthy time of one operation of each kind, where that is known."""
    unusual = excess_ms(timeline, [ranked(series.time_ms, 0.2) for series in timeline.series])
    level = unusual.mean(axis=0)
    best = _best_steps(level, share * _step_ms(timeline, level, level <= typical(level)))
    times = [typical(series.time_ms[:, best]) for series in timeline.series]
    all_wait = ranked(unusual, 0.5, axis=0)
    in_operations_ms = float(typical(peer_comparison.total_ms(timeline, times)))
    step_ms = _step_ms(timeline, all_wait - typical(all_wait[best]), best)
    step_ms = max(step_ms, in_operations_ms / 2) if step_ms else 2 * in_operations_ms
    observed = [float(typical(series.transfer_ms[best])) for series in timeline.series]
    comparable = int(best.sum()) >= _COMPARABLE_STEPS

    lateness: Floats = np.zeros(len(timeline.processes))
    transfers = peer_comparison.healthy_transfers(timeline, observed, stored, compare=comparable)
    if comparable:
        sigma = noise(unusual - ranked(unusual, 0.5, axis=0))
        doubt_ms = 2 * reference_error(sigma, int(best.sum()))
        lateness = peer_comparison.lateness(timeline, times)
        lateness[lateness < max(share * step_ms, doubt_ms)] = 0
        least_ms = max(share * step_ms, peer_comparison.COST_OF_A_BREAK * doubt_ms)
        by_ring = peer_comparison.less_ring_faults(timeline, times, observed, least_ms)
        transfers = list(map(min, transfers, by_ring))
    transfers = peer_comparison.where_it_matters(timeline, observed, transfers, share * step_ms / 2)
    slow_ms = np.zeros(len(timeline.processes))
    for number, series in enumerate(timeline.series):
        if transfers[number] < observed[number]:
            slow_ms[series.members] += observed[number] - transfers[number]
    ordinary = peer_comparison.flatten_slow_rings(times, observed, transfers)

    lost_ms = float(lateness.max() + slow_ms.max())
    return Reference(
        steps=int(best.sum()),
        step_ms=max(step_ms - lost_ms, 0.05 * step_ms),
        time_ms=ordinary,
        transfer_ms=transfers,
        constant_wait_ms=lost_ms
        - lateness
        + peer_comparison.total_ms(timeline, ordinary)
        - peer_comparison.total_ms(timeline, times),
    )


def excess_ms(timeline: Timeline, usual: list[Floats]) -> Floats:
    """By process and step, the time in operations beyond the usual."""
    excess = np.zeros((len(timeline.processes), len(timeline.steps)), np.float32)
    for series, usual_ms in zip(timeline.series, usual, strict=True):
        excess[series.members] += zeroed(series.time_ms - usual_ms[:, None])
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
