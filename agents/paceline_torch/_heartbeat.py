"""Sends a rank's heartbeats: one for each step, and one every few seconds while there is none."""

import atexit
import contextlib
import os
import threading
import time

import torch.distributed as dist

from paceline.wire.channels import PULSES_SUFFIX
from paceline.wire.records import Checkpoint, Heartbeat
from paceline_torch._measure.groups import collectives_begun
from paceline_torch._measure.waits import Waits
from paceline_torch._writer import TelemetryWriter, run_names

BEAT_S = 2.0
_STALLED_BEATS = 3

_next_run = run_names()


class HeartbeatSender:
    current: "HeartbeatSender | None" = None
    """A process has one count of steps. A new sender starts it afresh."""
    checkpoint: Checkpoint | None = None
    """The process's, whichever sender reports it."""

    def __init__(self) -> None:
        if HeartbeatSender.current:
            HeartbeatSender.current.stop()
        HeartbeatSender.current = self
        self._rank, self._world_size = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self._writer, self._run = TelemetryWriter(self._rank, PULSES_SUFFIX), _next_run()
        self._pid, self._steps_done = os.getpid(), 0
        self.waits: Waits | None = None
        self._stepped_at = time.monotonic()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="paceline-heartbeat", daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    def step_done(self, **measured: object) -> None:
        if not self._stopped.is_set():
            self._steps_done += 1
            self._stepped_at = time.monotonic()
            self._send(**measured)

    def stop(self, failure: str = "") -> None:
        """A rank that has left while another saves the model is not frozen."""
        if not self._stopped.is_set() and os.getpid() == self._pid:  # and not a forked helper
            self._stopped.set()
            self._thread.join(BEAT_S)
            self._send(exited=True, failure=failure)

    def _beat(self) -> None:
        moved_at, before = time.monotonic(), None
        while not self._stopped.wait(BEAT_S):
            now, begun = time.monotonic(), collectives_begun()
            moved_at = now if begun != before else max(moved_at, self._stepped_at)
            before = begun
            if now - self._stepped_at >= BEAT_S:
                stalled_s = max(0.0, now - moved_at)
                whereabouts = self._whereabouts() if stalled_s > _STALLED_BEATS * BEAT_S else {}
                self._send(stalled_s=round(stalled_s, 1), **whereabouts)

    def _whereabouts(self) -> dict[str, object]:
        # The training thread may be making or destroying a group just now.
        with contextlib.suppress(RuntimeError, ValueError, KeyError):
            if self.waits:
                return {"progress": self.waits.progress(), "blocked": self.waits.blocked}
        return {}

    def _send(self, **news: object) -> None:
        known = {"run": self._run, "rank": self._rank, "world_size": self._world_size}
        facts = (
            known
            | {"checkpoint": HeartbeatSender.checkpoint}
            | {"pid": self._pid, "steps_done": self._steps_done}
            | news
        )
        self._writer.write(lambda: Heartbeat(**facts).encode())  # type: ignore[arg-type]
