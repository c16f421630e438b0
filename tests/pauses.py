"""Pauses so long, by the ranks' clock, that no delay of the machine's can pass for one."""

import multiprocessing
import time
from types import SimpleNamespace

from paceline_torch._measure import timing

PAUSE_MS = 20_000
_TO_SETTLE_S = 0.04


def shared_pauses(monkeypatch):
    """Returns a function with which a rank pauses. Call this before the ranks are forked.

    The rank gives its peers a moment to begin waiting, and then puts everyone's clock forward.
    """
    skipped_s = multiprocessing.Value("d")
    clock = SimpleNamespace(perf_counter=lambda: time.perf_counter() + skipped_s.value)
    monkeypatch.setattr(timing, "time", clock)

    def pause(*_):
        time.sleep(_TO_SETTLE_S)
        skipped_s.value += PAUSE_MS / 1000

    return pause
