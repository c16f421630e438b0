"""A pipeline link's delay and bandwidth, from durations that each need only one host's clock."""

from typing import NamedTuple

from paceline.wire.records import LinkEnd, StageRecord

# Arrivals spread out by less than this are within what a busy host does to the measurement.
_SPREAD_TIMES, _SPREAD_MS = 1.25, 1.0


class LinkTiming(NamedTuple):
    delay_ms: float
    gap_ms: float
    """The least time between two arrivals, where it is the link that sets it; else 0."""


def link_timing(upstream: StageRecord, downstream: StageRecord) -> LinkTiming:
    delay, near, far = _delay_ms(upstream, downstream), upstream.downstream, downstream.upstream
    if not near or not far or not (gap := max(_gap_ms(near, far), _gap_ms(far, near))):
        return LinkTiming(delay, 0.0)
    # The later microbatches have queued, for a time that depends on the plan.
    return LinkTiming(min(delay, max(near.first_ms - far.first_ms, gap) / 2), gap)


def _delay_ms(upstream: StageRecord, downstream: StageRecord) -> float:
    """An activation's round trip, less the time that the next stage kept it, is two crossings.

    That overstates a direct link when the receiver was not yet ready; but then the receiver's own
    wait is short, and is the better bound. Delegates are always ready. The lower quartile leaves
    out scheduling hiccups.
    """
    direct = upstream.delegation in ("Off", "Unreachable")
    samples = sorted(
        min((round_trip - turnaround) / 2, receive if direct else round_trip)
        for round_trip, turnaround, receive in zip(
            upstream.round_trip_ms, downstream.turnaround_ms, downstream.receive_ms, strict=True
        )
    )
    if not samples:
        raise ValueError(f"the link after stage {upstream.index} has no samples")
    return max(0.0, samples[len(samples) // 4])


def _gap_ms(sender: LinkEnd, receiver: LinkEnd) -> float:
    """Latency shifts a burst of transfers as it is. A lack of bandwidth spreads it out."""
    spread = receiver.arrival_gap_ms > _SPREAD_TIMES * sender.send_gap_ms + _SPREAD_MS
    return receiver.arrival_gap_ms if spread else 0.0
