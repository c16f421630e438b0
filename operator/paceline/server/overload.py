"""Keeps the operator alive when agents send more than it can take, as when a whole fabric slows."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

_LONGEST_WAIT_S = 3.0
"""An agent gives up after 5 s."""
_BUSY_WAIT_S, _RAISED_EVERY_S, _LOWERED_AFTER_S = 0.75, 4.0, 12.0
_WIDEST_STRIDE = 8


class Overloaded(Exception):
    pass


class ReportQueue:
    """Reports take turns, with a turn of the event loop between them for the Lease and the jobs."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, asyncio.Lock()
        self._changed_at = self._busy_at = clock() - _RAISED_EVERY_S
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
        now = self._clock()
        if waited_s > _BUSY_WAIT_S:
            self._busy_at = now
            if now - self._changed_at >= _RAISED_EVERY_S:
                self.stride, self._changed_at = min(_WIDEST_STRIDE, 2 * self.stride), now
        elif self.stride > 1 and now - max(self._busy_at, self._changed_at) > _LOWERED_AFTER_S:
            self.stride, self._changed_at = self.stride // 2, now
