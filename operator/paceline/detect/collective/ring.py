"""Places a slow link from the order in which a ring's ranks finish.

Behind a slow link, its receiver finishes last and each later rank a little sooner, round to the
sender. Ranks' times then lie on a line that breaks at that one link. This has been seen on a ring
of four over TCP, and takes the ring to follow rank order. So it is only a hint.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paceline.telemetry.nccl.operations import Floats, Integers
from paceline.telemetry.nccl.timeline import OperationSeries, Timeline

_RINGS = {"AllReduce", "AllGather", "ReduceScatter"}
_FEW_HOSTS = 3
_CLEARLY_BEST = 8.0
"""Twice the log of how much better one break must fit than the next."""
_UNRESOLVED = 0.02
"""Of the largest spread. Finer differences say nothing, however well they fit."""


@dataclass(frozen=True)
class Edge:
    sender: int
    receiver: int
    jump_ms: float
    witnesses: int
    """The operations that show it."""


def slow_edge(
    timeline: Timeline, slowed: Sequence[tuple[OperationSeries, Floats]], caution: float = 1
) -> Edge | None:
    """From one communicator's series, each with its members' extra time."""
    ring = max((series for series, _ in slowed), key=lambda series: len(series.members))
    usable = [
        extra_ms
        for series, extra_ms in slowed
        if series.operation in _RINGS and np.isfinite(extra_ms).sum() == len(ring.members) > 1
    ]
    hosts = np.array([timeline.processes[member].host for member in ring.members])
    receivers = np.flatnonzero(hosts != np.roll(hosts, 1))
    if not usable or not len(receivers) or not np.ptp(usable, axis=1).any():
        return None

    times = np.array(usable, np.float64)
    if ring.ranks == 2:
        # A line through two points fits either way. But in all, the receiver finishes later.
        rise = float(np.diff(times.sum(axis=0))[0])
        receiver, jumps = int(rise > 0), np.array([abs(rise)])
    elif found := _best_break(times, ring, receivers, caution * _CLEARLY_BEST):
        receiver, jumps = found
    else:
        return None
    if (ring.member_ranks[receiver - 1] + 1) % ring.ranks != ring.member_ranks[receiver]:
        return None  # it breaks at a rank that has no log
    ends = int(ring.members[receiver - 1]), int(ring.members[receiver])
    return Edge(*ends, float(jumps.sum()), len(jumps))


def _best_break(
    times: Floats, ring: OperationSeries, receivers: Integers, margin: float
) -> tuple[int, Floats] | None:
    """Fits a line from each possible receiver. Its slope may go either way, since a rank's time
    also depends on how it left the operation before."""
    ramps = (ring.member_ranks - ring.member_ranks[receivers, None]) % ring.ranks
    if len(receivers) > _FEW_HOSTS and receivers[0] == 0:
        # Ranks of one host may come from different operations. Its mean is spared that.
        sizes = np.diff(receivers, append=len(ring.members))
        ramps, times = (np.add.reduceat(each, receivers, axis=1) / sizes for each in (ramps, times))
    ramps = ramps - ramps.mean(axis=1, keepdims=True)
    centred = times - times.mean(axis=1, keepdims=True)
    slopes = centred @ ramps.T / (ramps**2).sum(axis=1)
    spread = (centred**2).sum(axis=1, keepdims=True)
    misfit = spread - slopes**2 * (ramps**2).sum(axis=1)

    explained = (spread - misfit).max()
    # A host's ranks move together, so it is hosts that count as observations.
    scores = max(2, len(receivers) - 2) * np.log(misfit + _UNRESOLVED**2 * explained + 1e-9)
    best, second = np.argsort(scores.sum(axis=0))[:2]
    shows_it = (scores.argmin(axis=1) == best) & (misfit[:, best] < spread[:, 0] / 2)
    if (scores[:, second] - scores[:, best]).sum() < margin or not shows_it.any():
        return None
    return int(receivers[best]), np.abs(slopes[shows_it, best]) * (ring.ranks - 1)
