"""Measures a link with many TCP connections, so that one slow path does not pass for a slow link.

Bytes and busy time are the kernel's counts. On a slow link no whole chunk may arrive in the time
that there is, and a thread that is short of CPU would count too late.
"""

import threading
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from statistics import fmean, median
from typing import NamedTuple

from paceline_torch._transport.frames import BLOCK_BYTES, LinkError
from paceline_torch._transport.interfaces import Interface
from paceline_torch._transport.receiver import Receiver
from paceline_torch._transport.sender import Sender
from paceline_torch._transport.sockets import Offer, Work

FILLER_BYTES = 2**24
TURN_S = 0.15
"""How long each end sends. They take turns, or acknowledgements would queue behind data."""

_FILLERS = 64
_READY = memoryview(b"ready")
_CONNECT_S, _MEET_S = 1.0, 2.0
_LIMITED_AT, _STUCK_AT = 0.65, 0.4
"""The shares of a turn for which a connection is busy if it is at its limit, or stuck."""
_FAR_SLOWER = 0.25
_USUAL_AT = 0.4
"""A share of a link's bytes. Under a half, so that a few lucky connections set no standard."""
_LEAST_BYTES_COMPARED = 2 * BLOCK_BYTES
"""While connections have carried less, those that came last to one queue look slow."""


class TcpRate(NamedTuple):
    mbps: float
    is_limited: bool
    """Whether the network set that rate, and not a lack of CPU."""
    connections: int
    slow_connections: int
    slow_mbps: float = 0.0
    """What the slow connections have carried together."""

    @property
    def is_troubled(self) -> bool:
        """One connection may be slow by chance, as after a lost packet."""
        return self.slow_connections > 1


class TcpGauge:
    """One end of a link, over some of its interfaces. It listens until it is closed."""

    def __init__(self, interfaces: Sequence[Interface], filler: memoryview) -> None:
        """`filler` has `FILLER_BYTES` that may be overwritten."""
        self._interfaces, self._filler = interfaces, filler
        self._peer_is_ready = threading.Event()
        self._receiver = Receiver(
            "a probe",
            interfaces,
            _FILLERS + 1,
            allocate=lambda size: filler[:size],
            stamp=self._peer_is_ready.set,
        )

    @property
    def offer(self) -> Offer:
        return self._receiver.offer

    def measure(self, peer: Offer, goes_first: bool) -> TcpRate:
        """The rate towards the peer, which calls this too, and of which one goes first."""
        with self._dialled(peer) as greeter:
            if is_reachable := greeter.await_connection(_CONNECT_S):
                with suppress(LinkError):
                    greeter.flush(_CONNECT_S)
                self._peer_is_ready.wait(_MEET_S)  # it may still be measuring another link
        if not is_reachable:
            return rate_of(0, greeter.work_done, _CONNECT_S)

        if not goes_first:
            time.sleep(TURN_S)
        rate = self._flood(peer)
        if goes_first:
            time.sleep(TURN_S)
        return rate

    def close(self) -> None:
        self._receiver.abort()

    def _flood(self, peer: Offer) -> TcpRate:
        with self._dialled(peer) as sender:
            sender.keeps_bad_subflows = True
            # The answer waits behind whatever the peer's turn has left in the link's queue.
            sender.await_connection(_CONNECT_S)
            began = time.monotonic()
            for _ in range(_FILLERS):
                sender.post(self._filler)
            time.sleep(TURN_S)
        return rate_of(sender.acknowledged_bytes, sender.work_done, time.monotonic() - began)

    @contextmanager
    def _dialled(self, peer: Offer) -> Iterator[Sender]:
        """New connections, whose first message says that this end is ready."""
        sender = Sender("a probe", self._interfaces, peer, _FILLERS + 1)
        try:
            sender.post(_READY)
            yield sender
        finally:
            sender.reset()


def rate_of(size_bytes: int, connections: Sequence[Work], elapsed_s: float) -> TcpRate:
    """A rank that is short of CPU sends slowly too, but then its connections lie idle."""
    usual_busy_s = median([each.busy_s for each in connections] or [0])
    slow = _slow_ones(connections, elapsed_s)
    return TcpRate(
        mbps=8e-6 * size_bytes / elapsed_s,
        is_limited=usual_busy_s > _LIMITED_AT * elapsed_s,
        connections=len(connections),
        slow_connections=len(slow),
        slow_mbps=8e-6 * sum(each.acknowledged_bytes for each in slow) / elapsed_s,
    )


def _slow_ones(connections: Sequence[Work], elapsed_s: float) -> list[Work]:
    """Those that have been busy for long, and far slower than the usual one."""
    busy = [each for each in connections if each.busy_s]
    if not busy or fmean(each.acknowledged_bytes for each in busy) < _LEAST_BYTES_COMPARED:
        return []
    least_rate = _FAR_SLOWER * _usual_rate(busy)
    stuck = (each for each in busy if each.busy_s > _STUCK_AT * elapsed_s)
    return [each for each in stuck if each.acknowledged_bytes < least_rate * each.busy_s]


def _usual_rate(busy: Sequence[Work]) -> float:
    """The usual connection's bytes a second.

    It is picked by bytes and not by count, since most connections may be on slow paths.
    """

    def rate(connection: Work) -> float:
        return connection.acknowledged_bytes / connection.busy_s

    slowest_first = sorted(busy, key=rate)
    carried = list(accumulate(each.acknowledged_bytes for each in slowest_first))
    return rate(slowest_first[bisect_left(carried, _USUAL_AT * carried[-1])])
