"""Follows a local job from a thread, prints its events, and records it."""

import gzip
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from paceline.api.base import Event
from paceline.local.job import LocalJob

PERIOD_S = 0.5


class Monitor:
    def __init__(self, job: LocalJob, record: Path | None, tell: Callable[[Event], None]) -> None:
        """Raises OSError if the recording cannot be made."""
        self._job, self._tell, self._open = job, tell, ExitStack()
        self._recording = record and self._open.enter_context(gzip.GzipFile(record, "wb"))
        self._stopped, self._heard = threading.Event(), False
        self._thread = threading.Thread(target=self._follow)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _follow(self) -> None:
        try:
            with self._open:
                while not self._stopped.wait(PERIOD_S):
                    self._catch_up()
                self._catch_up()
        except Exception as error:
            message = f"No longer following the job, which trains on ({error!r})."
            return self._tell(Event("Off", message, warning=True))
        if not self._heard:
            message = "No step of a torch optimizer or pipeline schedule was seen."
            return self._tell(Event("NoTelemetry", message, warning=True))
        steps = max(self._job.steps_done.values())
        return self._tell(Event("Ended", f"The job has ended. Optimizer steps seen: {steps}."))

    def _catch_up(self) -> None:
        job = self._job
        job.catch_up()
        if job.steps_done and not self._heard:
            self._heard, ranks = True, job.job.pods
            self._tell(Event("Started", f"Watching {ranks} rank{'s' * (ranks != 1)}."))
        while job.events:
            self._tell(job.events.pop(0))
        for chunk in job.engine.recorder.drain():
            if self._recording:
                self._recording.write(chunk.encode())
                self._recording.flush()
