"""How much of a step a rank lost on the run queue, by the kernel's count."""

import heapq
import time
from contextlib import suppress
from pathlib import Path

_OWN, _ALL = Path("/proc/thread-self"), Path("/proc/self/task")
# A trainer may have a hundred threads, so they are read only while waits take this much of a step.
_NOTABLE_SHARE = 0.01
# Threads wait side by side, so their sum overstates the delay.
_SHARE_OF_SUM = 0.5
# Each idle gloo group polls on a thread of its own, and Megatron makes dozens. They delay nothing.
_MOST_THREADS_SUMMED = 6


class CpuWait:
    """The threads that carry transfers wake far more often than the training thread does."""

    def __init__(self) -> None:
        self._read_at, self._totals_ms = time.monotonic(), {_OWN: _total_ms(_OWN)}

    def end_step(self) -> float:
        """On the training thread. Returns the milliseconds lost since the last call."""
        began, self._read_at = self._read_at, time.monotonic()
        totals_ms = {thread: _total_ms(thread) for thread in self._totals_ms}
        waits_ms = {each: max(0.0, ms - self._totals_ms[each]) for each, ms in totals_ms.items()}
        own_ms = waits_ms.pop(_OWN)
        longest_ms = heapq.nlargest(_MOST_THREADS_SUMMED, waits_ms.values())
        lost_ms = max(own_ms, _SHARE_OF_SUM * sum(longest_ms))

        threads = [_OWN]
        if lost_ms > _NOTABLE_SHARE * 1000 * (self._read_at - began):
            threads += _ALL.iterdir()
        self._totals_ms = {each: totals_ms.get(each) or _total_ms(each) for each in threads}
        return lost_ms


def _total_ms(thread: Path) -> float:
    """0 if the thread has ended, or if the kernel does not say."""
    with suppress(OSError, IndexError):
        return int((thread / "schedstat").read_bytes().split()[1]) / 10**6
    return 0.0
