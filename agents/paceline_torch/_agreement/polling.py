"""Waits for a key of the job's store by asking again and again.

The store's own `wait` and `get` hold the connection until the key is there. The job uses the same
connection, so its own `new_group()` could deadlock behind them.
"""

import time

from torch._C._distributed_c10d import Store

from paceline_torch._agreement.run import pause

# All waiting ranks together ask the store at most this often.
_BACKGROUND_REQUESTS_A_SECOND = 2_000
_URGENT_REQUESTS_A_SECOND = 20_000
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.001, 0.25
_PAUSE_OVER_WAIT = 0.1

_NO_VALUE = b"\xff"
"""No text is encoded so."""


def read(store: Store, key: str) -> bytes | None:
    """The key's value, or None. It is one request, which changes nothing and never waits."""
    value: bytes = store.compare_set(key, _NO_VALUE, _NO_VALUE)  # type: ignore[arg-type]
    return None if value == _NO_VALUE else value


def background_period_s(ranks: int) -> float:
    """How often each of so many ranks may ask the store while the job trains."""
    return ranks / _BACKGROUND_REQUESTS_A_SECOND


class Poller:
    """One rank's wait. Its pauses grow with the number of ranks, and with the time waited."""

    def __init__(
        self, ranks: int, limit_s: float, *, is_urgent: bool, backs_off: bool = True
    ) -> None:
        """
        Args:
            ranks: How many may be waiting at once.
            is_urgent: Whether training stands still meanwhile.
            backs_off: Without it the pauses stay short, so that all learn the answer together.
        """
        period_s = background_period_s(ranks)
        least_s = ranks / _URGENT_REQUESTS_A_SECOND if is_urgent else period_s
        self._shortest_s = max(least_s, _SHORTEST_PAUSE_S)
        self._longest_s = max(period_s, _LONGEST_PAUSE_S) if backs_off else self._shortest_s
        self._began = time.monotonic()
        self.limit_s = limit_s

    @property
    def is_over(self) -> bool:
        return time.monotonic() - self._began >= self.limit_s

    def next_pause_s(self) -> float:
        waited_s = time.monotonic() - self._began
        pause_s = max(self._shortest_s, min(_PAUSE_OVER_WAIT * waited_s, self._longest_s))
        return max(0.0, min(pause_s, self.limit_s - waited_s))

    def for_key(self, store: Store, key: str) -> bytes | None:
        """The key's value, or None if the time is up first. Raises Ended once the run is over."""
        while (value := read(store, key)) is None and not self.is_over:
            pause(self.next_pause_s())
        return value
