"""Sends a rank's heartbeats: one for each step, and one every few seconds while there is none."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from paceline.wire.channels import PULSES_SUFFIX
from paceline.wire.records import Checkpoint, Heartbeat
from paceline_torch._agreement.run import Run
from paceline_torch._lifeline import Lifeline
from paceline_torch._measure.groups import traffic
from paceline_torch._measure.waits import Whereabouts
from paceline_torch._writer import TelemetryWriter

BEAT_S = 2.0
_STALLED_BEATS = 3


class HeartbeatSender:
    def __init__(self, run: Run, whereabouts: Callable[[], Whereabouts]) -> None:
        """It sends nothing until it is started. `whereabouts` is asked once the rank stalls."""
        self._run = run
        self._whereabouts = whereabouts
        self._writer = TelemetryWriter(run.rank, PULSES_SUFFIX)
        self._lifeline = Lifeline(run.rank)
        self._steps_done = 0
        self._step_sent_at = self._moved_at = time.monotonic()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="paceline-heartbeat", daemon=True)
        self.checkpoint: Checkpoint | None = None
        """Every heartbeat repeats it."""

    def start(self) -> None:
        if not self._thread.ident:
            self._thread.start()
            # A process with no peers holds nobody up, and may be a helper beside the real rank 0.
            if self._run.ranks > 1 and not self._stopped.is_set():
                self._lifeline.start()

    def leave_to_parent(self) -> None:
        self._lifeline.leave_to_parent()

    def note_movement(self) -> None:
        """The job has done something that is neither a step nor a collective, so it is not hung."""
        self._moved_at = time.monotonic()

    def send_step(self, number: int, **measured: Any) -> None:
        if not self._stopped.is_set():
            self._steps_done = number + 1
            self._step_sent_at = self._moved_at = time.monotonic()
            self._send(**measured)

    def stop(self, failure: str = "") -> None:
        """Says goodbye, since a rank that has left while another saves the model is not frozen."""
        if self._stopped.is_set():
            return
        self._stopped.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(BEAT_S)
        if self._thread.ident or failure:
            self._send(exited=True, failure=failure)
        self._lifeline.stop()

    def _beat(self) -> None:
        traffic_before = None
        while not self._stopped.wait(BEAT_S):
            # The training thread may be making or destroying a group just now.
            with suppress(RuntimeError, ValueError, KeyError):
                if (traffic_now := traffic()) != traffic_before:
                    self.note_movement()
                traffic_before = traffic_now
            if time.monotonic() - self._step_sent_at >= BEAT_S:
                self._send_idle()

    def _send_idle(self) -> None:
        stalled_s = max(0.0, time.monotonic() - self._moved_at)
        whereabouts = Whereabouts()
        if stalled_s > _STALLED_BEATS * BEAT_S:
            with suppress(RuntimeError, ValueError, KeyError):
                whereabouts = self._whereabouts()
        self._send(stalled_s=round(stalled_s, 1), **whereabouts._asdict())

    def _send(self, **news: Any) -> None:
        def line() -> bytes:
            return Heartbeat(
                run=self._run.name,
                rank=self._run.rank,
                world_size=self._run.ranks,
                pid=os.getpid(),
                steps_done=self._steps_done,
                checkpoint=self.checkpoint,
                **news,
            ).encode()

        self._writer.write(line)
