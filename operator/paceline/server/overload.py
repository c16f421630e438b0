"""Keeps the operator alive when agents send more than it can take, as when a whole fabric slows."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

_LONGEST_WAIT_S = 3.0
"""An agent gives up after 5 s."""
_BUSY_WAIT_S, _RAISED_AFTER_S, _LOWERED_AFTER_S = 0.25, 4.0, 8.0
_WIDEST_STRIDE = 8


class Overloaded(Exception):
    pass


class ReportQueue:
    """Reports take turns, with a turn of the event loop between them for the Lease and the jobs."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, asyncio.Lock()
        self._busy, self._since = False, clock()
        self.stride = 1
        """Agents are asked for one step in this many of a large job."""

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Raises Overloaded if it comes too late."""
        came = self._clock()
        async with self._lock:
            await asyncio.sleep(0)
            self._adapt(waited_s := self._clock() - came)
            if waited_s > _LONGEST_WAIT_S:
                raise Overloaded
            yield

    def _adapt(self, waited_s: float) -> None:
        """A queue that one pause has made, as for garbage collection, is gone too soon to count."""
        now, busy = self._clock(), waited_s > _BUSY_WAIT_S
        if busy != self._busy:
            self._busy, self._since = busy, now
        elif now - self._since > (_RAISED_AFTER_S if busy else _LOWERED_AFTER_S):
            stride = 2 * self.stride if busy else self.stride // 2
            self.stride, self._since = min(max(1, stride), _WIDEST_STRIDE), now
