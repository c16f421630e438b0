"""Keeps one sender from taking the time that is meant for all."""

import time

_SWEPT_AT = 65_536


class RateLimit:
    """A token bucket for each key, kept as the time at which it will be full again."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._gap_s, self._depth_s = 1 / per_second, burst / per_second
        self._full_at: dict[str, float] = {}

    def exhausted(self, key: str) -> bool:
        return self._full_at.get(key, 0) - time.monotonic() > self._depth_s - self._gap_s

    def take(self, key: str) -> bool:
        """Whether there was one to take."""
        if self.exhausted(key):
            return False
        now = time.monotonic()
        if len(self._full_at) >= _SWEPT_AT:
            self._full_at = {other: at for other, at in self._full_at.items() if at > now}
        self._full_at[key] = max(now, self._full_at.get(key, 0)) + self._gap_s
        return True
