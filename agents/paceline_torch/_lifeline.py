"""A rank's sign of life that needs neither the GIL nor `atexit`.

A thread stays inside one long write to a small named pipe. The kernel carries that write on for as
long as the process runs, and closes the pipe however the process ends. The node's agent reads it.
"""

import fcntl
import mmap
import os
import signal
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from paceline.wire.channels import LIFELINE_SUFFIX, TELEMETRY_DIR_ENV

_PAGES_A_WRITE = 16384
"""The agent reads a page in each poll of a silent rank. Pages of zeros take no memory."""
_EXIT_GRACE_S = 2.0


class Lifeline:
    def __init__(self, rank: int) -> None:
        folder = os.environ.get(TELEMETRY_DIR_ENV)
        self._path = Path(folder, f"rank-{rank}{LIFELINE_SUFFIX}") if folder else None
        self._pipe: int | None = None
        self._thread = threading.Thread(target=self._fill, name="paceline-lifeline", daemon=True)

    def start(self) -> None:
        """If the pipe cannot be made, the rank's heartbeats are its only sign of life."""
        if not self._path:
            return
        with suppress(OSError):
            self._pipe = _new_pipe(self._path)
            self._thread.start()

    def stop(self) -> None:
        pipe, self._pipe = self._pipe, None
        if pipe is None or self._path is None:
            return
        with suppress(OSError):
            if os.path.samestat(os.fstat(pipe), self._path.stat()):  # ranks may have been swapped
                self._path.unlink()
        with suppress(OSError):
            os.set_blocking(pipe, False)
            os.read(pipe, mmap.PAGESIZE)  # which wakes the write
        if self._thread.is_alive():
            self._thread.join(_EXIT_GRACE_S)
        # The job may get the same number for a file of its own, to which nothing must be written.
        if not self._thread.is_alive():
            os.close(pipe)

    def leave_to_parent(self) -> None:
        """For a fork, which would keep the pipe open after the rank has ended."""
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            with suppress(OSError):
                os.close(pipe)

    def _fill(self) -> None:
        # A signal would end the write, and the next cannot begin without the GIL.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with suppress(OSError):
            size = _PAGES_A_WRITE * mmap.PAGESIZE
            zeros = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
            while (pipe := self._pipe) is not None:
                os.write(pipe, zeros)


def _new_pipe(path: Path) -> int:
    """It is open for reading too, so a write never fails for want of a reader."""
    path.unlink(missing_ok=True)
    os.mkfifo(path)
    with ExitStack() as on_failure:
        on_failure.callback(path.unlink)  # or it would say that the rank has ended
        pipe = os.open(path, os.O_RDWR)
        on_failure.callback(os.close, pipe)
        os.fchmod(pipe, 0o644)  # the agent is another user
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, mmap.PAGESIZE)
        on_failure.pop_all()
    return pipe
