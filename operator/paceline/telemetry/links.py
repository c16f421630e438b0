"""A pipeline link's delay and bandwidth, from durations that each need only one host's clock."""

import math
from collections.abc import Sequence
from itertools import pairwise
from operator import sub
from statistics import mean, median_low
from typing import NamedTuple

from paceline.pipeline import Gaps
from paceline.wire.records import LinkEnd, StageRecord

_NOISE_MS = 1.0


class LinkTiming(NamedTuple):
    delay_ms: float
    gap_ms: Gaps


def link_timing(upstream: StageRecord, downstream: StageRecord) -> LinkTiming:
    near, far = upstream.downstream, downstream.upstream
    if near and far and near.posted_ms and far.posted_ms:
        return _from_transfers(near, far, direct=upstream.delegation in ("Off", "Unreachable"))
    if not upstream.round_trip_ms:
        return LinkTiming(0.0, Gaps())

    # The first release's library posts every receive early, and reports round trips.
    delay = _delay_ms(upstream, downstream)
    if (
        not near
        or not far
        or not any(
            gaps := Gaps(
                _gap_ms(near.sent_ms, far.arrived_ms), _gap_ms(far.sent_ms, near.arrived_ms)
            )
        )
    ):
        return LinkTiming(delay, Gaps())
    # The later microbatches have queued, for a time that depends on the plan.
    first_both_ways = near.arrived_ms[0] - near.sent_ms[0] - (far.sent_ms[0] - far.arrived_ms[0])
    return LinkTiming(min(delay, max(first_both_ways, sum(gaps)) / 2), gaps)


_Transfer = tuple[float, float, float]
"""When it was sent, when its receive was posted, and when it arrived, on the receiver's clock."""


def _from_transfers(near: LinkEnd, far: LinkEnd, direct: bool) -> LinkTiming:
    """It holds under any order, and wherever that posts its receives.

    The quickest crossing in each direction gives the clocks' offset. A direct transfer starts only
    once the sender has heard of the receive, so from a late receive it takes two crossings. Either
    measure can only overstate the delay, when the other end was late, and so the lesser is taken.
    A slow rank is thus never taken for a slow link.
    """
    there = min(map(sub, far.arrived_ms, near.sent_ms))
    back = min(map(sub, near.arrived_ms, far.sent_ms))
    offset = (there - back) / 2
    ways = _transfers(near, far, offset), _transfers(far, near, -offset)
    samples = sorted(
        min(arrived - sent, (arrived - posted) / 2 if direct else math.inf)
        for sent, posted, arrived in (*ways[0], *ways[1])
    )
    delay, quickest = max(0.0, samples[len(samples) // 4]), max(0.0, there - offset)

    gaps = Gaps(*(_direct_gap_ms(w, delay) if direct else _queue_gap_ms(w, 0.0) for w in ways))
    if any(gaps):
        # The later transfers have queued, for a time that depends on the plan.
        return LinkTiming(min(max(delay, max(gaps)), max(quickest, sum(gaps) / 2)), gaps)
    return LinkTiming(delay, gaps)


def _transfers(sender: LinkEnd, receiver: LinkEnd, offset: float) -> list[_Transfer]:
    sent = [ms + offset for ms in sender.sent_ms]
    return list(zip(sent, receiver.posted_ms, receiver.arrived_ms, strict=True))


def _direct_gap_ms(transfers: list[_Transfer], latency_ms: float) -> float:
    """A hiccup looks like a queue too, but a link delivers nothing faster than its own pace.

    A delegate may, since it sends several transfers at once.
    """
    spacings = sorted(later[2] - earlier[2] for earlier, later in pairwise(transfers))
    pace_ms = max(0.0, spacings[len(spacings) // 4]) if spacings else 0.0
    return min(_queue_gap_ms(transfers, latency_ms), pace_ms) or _carry_ms(transfers, latency_ms)


def _queue_gap_ms(transfers: list[_Transfer], handshake_ms: float) -> float:
    started = [max(sent, posted + handshake_ms) for sent, posted, _ in transfers]
    return _gap_ms(started, [arrived for _, _, arrived in transfers])


def _carry_ms(transfers: list[_Transfer], latency_ms: float) -> float:
    """What a transfer takes beyond the latency, under an order that lets none queue.

    One that took longer than the quickest had a late receive, and so can be timed from that.
    """
    quickest = min([arrived - sent for sent, _, arrived in transfers])
    beyond = median_low(
        [min(end - sent - quickest, end - posted) for sent, posted, end in transfers]
    )
    carry = beyond - 2 * latency_ms
    return carry if carry > max(_NOISE_MS, latency_ms) else 0.0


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
    return max(0.0, samples[len(samples) // 4])


def _gap_ms(starts: Sequence[float], arrivals: Sequence[float]) -> float:
    """Latency delays every transfer alike. A lack of bandwidth makes them queue.

    Those that have queued for long then arrive at the link's own pace. The clocks' offset is the
    same in every crossing, and so drops out.
    """
    crossings = [arrived - sent for sent, arrived in zip(starts, arrivals, strict=True)]
    quickest = min(crossings)
    gaps = [
        gap
        for n in range(2, len(arrivals))  # the first arrival may have been noticed late
        if crossings[n] - quickest > (gap := arrivals[n] - arrivals[n - 1]) / 2 + _NOISE_MS
    ]
    return max(0.0, mean(gaps)) if gaps else 0.0
