"""Appends this rank's telemetry for the node's agent. A failure here costs nothing but that."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from paceline.wire.channels import TELEMETRY_DIR_ENV

log = logging.getLogger("paceline")


class TelemetryWriter:
    def __init__(self, rank: int, suffix: str) -> None:
        folder = os.environ.get(TELEMETRY_DIR_ENV)
        self._path = Path(folder, f"rank-{rank}{suffix}") if folder else None
        self._mid_line = False
        self._warned = False

    def write(self, line: Callable[[], bytes]) -> None:
        """The line is made in here, since making it may fail too."""
        try:
            if self._path:
                self._append(self._path, line())
        except (OSError, ValueError) as error:
            if not self._warned:
                log.warning("Dropping telemetry while it cannot be written: %s", error)
            self._warned = True

    def _append(self, path: Path, line: bytes) -> None:
        if self._mid_line:  # a full volume cut the last record short
            line = b"\n" + line
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK)
        try:
            os.fchmod(descriptor, 0o666)  # the agent, another user, frees what it has read
            self._mid_line = os.write(descriptor, line) < len(line)
        finally:
            os.close(descriptor)
