"""Places a slow link from the order in which a ring's ranks finish.

A slow link's receiver finishes last, and each rank after it a little sooner. Buffers hold back the
ranks just before the link, so their times may rise again. This has been seen on a ring of four
over TCP, and takes the ring to follow rank order. So it is only a hint.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from paceline.detect.collective.series import noise, typical
from paceline.telemetry.nccl.operations import Flags, Floats
from paceline.telemetry.timeline import OperationSeries, Timeline

_RINGS = {"AllReduce", "AllGather", "ReduceScatter"}
_SIGMAS = 3
_SHEER = 0.7
"""Of the whole spread, in the one jump from a sender to its receiver."""


@dataclass(frozen=True)
class Edge:
    sender: int
    receiver: int
    spread_ms: float
    """In a step, between the ranks that finish first and last."""


def slow_edge(
    timeline: Timeline, ring: Sequence[OperationSeries], during: Flags, before: Flags | None
) -> Edge | None:
    """From one communicator's series. With no steps before, it goes by the faulty ones alone."""
    ring = [series for series in ring if series.operation in _RINGS and series.whole]
    if not ring:
        return None
    members = ring[0].members
    hosts = np.array([timeline.processes[member].host for member in members])
    starts = np.flatnonzero(hosts != np.roll(hosts, 1))
    if len(starts) < 2 or starts[0] != 0:
        return None
    sizes = np.diff(starts, append=len(members))
    profiles = []
    for lateness, healthy_spread_ms in _finishing(ring, during, before):
        by_host = np.add.reduceat(lateness - lateness.mean(axis=0), starts) / sizes[:, None]
        profile = typical(by_host)
        doubt_ms = _SIGMAS * 1.8 * noise(by_host) / np.sqrt(by_host.shape[1])
        if np.ptp(profile) > 2 * doubt_ms + 3 * healthy_spread_ms:
            profiles.append((profile, doubt_ms))
    # The receiver also begins the next operation last, and so spends the least time in it.
    if before is not None:
        profiles += [(-profile, ms) for profile, ms in profiles if _is_sheer(-profile)]
    for profile, doubt_ms in profiles:
        if (last := _receiver(profile, doubt_ms)) is not None:
            sender, receiver = members[starts[last] - 1], members[starts[last]]
            return Edge(int(sender), int(receiver), float(np.ptp(profile)))
    return None


def _finishing(
    ring: Sequence[OperationSeries], during: Flags, before: Flags | None
) -> Iterator[tuple[Floats, float]]:
    """By member and faulty step, how late it ends; with how far healthy members differ in that."""

    def usable(values: Floats) -> Floats:
        return values[:, ~np.isnan(values).any(axis=0)]

    if before is not None:
        # Against the steps before, so that the hosts' clocks drop out.
        ends = [
            (s.sample_ended_ms - typical(s.sample_ended_ms[:, before])[:, None]) * s.per_step
            for s in ring
        ]
        ends = [each[:, during] for each in ends if np.isfinite(each[:, during]).mean() > 0.5]
        if ends and (timed := usable(np.sum(ends, axis=0))).size:
            yield timed, 0.0
            return
    # A rank that ends late also spends longer, unless it began late too. So one at a time.
    found = []
    for series in ring:
        times = series.time_ms
        healthy = np.zeros(len(times)) if before is None else typical(times[:, before])
        if (spent := usable(times[:, during] - healthy[:, None])).size:
            found.append((spent, float(np.ptp(healthy))))
    yield from sorted(found, key=lambda each: -np.ptp(typical(each[0])))


def _is_sheer(profile: Floats) -> bool:
    jumps = profile - np.roll(profile, 1)
    return bool(len(profile) > 3 and jumps.max() > _SHEER * np.ptp(profile) > -jumps.min())


def _receiver(profile: Floats, doubt_ms: float) -> int | None:
    """None unless the times fall from one peak and then only rise, as they do round a ring."""
    hosts, sheer = len(profile), _is_sheer(profile)
    peak = int((profile - np.roll(profile, 1) if sheer else profile).argmax())
    near = set(np.flatnonzero(profile >= profile.max() - doubt_ms).tolist())
    before, after = (peak - 1) % hosts, (peak + 1) % hosts
    if peak not in near or not (sheer or near <= {before, peak} or near <= {peak, after}):
        return None
    around = np.roll(profile, -peak)
    lowest = int(around.argmin())
    falls, rises = around[: lowest + 1], around[lowest:]
    bumps = np.append(falls - np.minimum.accumulate(falls), np.maximum.accumulate(rises) - rises)
    if bumps.max() > doubt_ms * (1 + sheer) + 0.05 * np.ptp(profile):
        return None
    mirrored = lowest == 1 and hosts > 3
    if sheer or len(near) == 1 or hosts == 2:
        return None if mirrored else peak
    # Two neighbours that end together share a slow NIC, which the link between them touches.
    # If noise only hides a slope from one to the other, that link may be a healthy one.
    last = after if after in near else peak
    fall = profile[last] - profile[(last + 1) % hosts]
    slope = min(fall, np.ptp(profile) / (hosts - 1)) if mirrored else fall
    return last if slope > 2 * np.ptp(profile[list(near)]) + doubt_ms else None
