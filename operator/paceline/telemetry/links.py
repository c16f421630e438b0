"""A pipeline link's delay and bandwidth, from durations that each need only one host's clock."""

from statistics import mean
from typing import NamedTuple

from paceline.pipeline import Gaps
from paceline.wire.records import LinkEnd, StageRecord

_NOISE_MS = 1.0


class LinkTiming(NamedTuple):
    delay_ms: float
    gap_ms: Gaps


def link_timing(upstream: StageRecord, downstream: StageRecord) -> LinkTiming:
    delay, near, far = _delay_ms(upstream, downstream), upstream.downstream, downstream.upstream
    if not near or not far or not any(gaps := Gaps(_gap_ms(near, far), _gap_ms(far, near))):
        return LinkTiming(delay, Gaps())
    # The later microbatches have queued, for a time that depends on the plan.
    first_both_ways = near.arrived_ms[0] - near.sent_ms[0] - (far.sent_ms[0] - far.arrived_ms[0])
    return LinkTiming(min(delay, max(first_both_ways, sum(gaps)) / 2), gaps)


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
    """Latency delays every transfer alike. A lack of bandwidth makes them queue.

    Those that have queued for long then arrive at the link's own pace. The clocks' offset is the
    same in every crossing, and so drops out.
    """
    arrivals = receiver.arrived_ms
    crossings = [arrived - sent for sent, arrived in zip(sender.sent_ms, arrivals, strict=True)]
    gaps = [
        gap
        for n in range(2, len(arrivals))  # the first arrival may have been noticed late
        if crossings[n] - min(crossings) > (gap := arrivals[n] - arrivals[n - 1]) / 2 + _NOISE_MS
    ]
    return max(0.0, mean(gaps)) if gaps else 0.0
