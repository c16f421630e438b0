"""Pauses so long, by the ranks' clock, that no delay of the machine's can pass for one."""

import multiprocessing
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from paceline_lab.host import wait_until
from paceline_torch._measure import timing

PAUSE_MS = 20_000
_LOOKS, _BETWEEN_LOOKS_S = 3, 0.005


def shared_pauses(monkeypatch):
    """Returns a function with which a rank pauses. Call this before the ranks are forked.

    The rank lets its peers run until they wait, and then puts everyone's clock forward. Any sooner,
    the pause would also lengthen a transfer that is under way.
    """
    skipped_s = multiprocessing.Value("d")
    clock = SimpleNamespace(perf_counter=lambda: time.perf_counter() + skipped_s.value)
    monkeypatch.setattr(timing, "time", clock)

    def pause(*_):
        wait_until("all other threads of the ranks wait", _have_settled, period_s=_BETWEEN_LOOKS_S)
        skipped_s.value += PAUSE_MS / 1000

    return pause


def _have_settled():
    """One look could miss a thread that another wakes behind it."""
    for _ in range(_LOOKS):
        time.sleep(_BETWEEN_LOOKS_S)
        if any(map(_is_running, _other_threads())):
            return False
    return True


def _other_threads():
    test, own = os.getppid(), str(threading.get_native_id())
    ranks = Path(f"/proc/{test}/task/{test}/children").read_text().split()
    return [
        path for rank in ranks for path in Path("/proc", rank).glob("task/*") if path.name != own
    ]


def _is_running(thread):
    """A thread that waits for a core counts too."""
    with suppress(OSError):  # it has ended
        return "State:\tR" in (thread / "status").read_text()
    return False
