"""Asks why a rank has fallen silent, by the named pipe that its process keeps filling.

A pipe that fills again belongs to a process that runs, though some call keeps its GIL. One with no
writer belongs to a process that has ended. One that stays empty belongs to a frozen process.
"""

import itertools
import mmap
import os
import re
import stat
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from paceline.tailing import MAX_FILES
from paceline.wire.channels import LIFELINE_SUFFIX

SILENT_AFTER_S = 5.0
"""Longer than a rank ever takes between two heartbeats."""

_NAME = re.compile(rf"rank-([0-9]{{1,9}}){re.escape(LIFELINE_SUFFIX)}")


class SilentRanks(NamedTuple):
    gil_holders: tuple[int, ...] = ()
    gone: tuple[int, ...] = ()


class Lifelines:
    """Those in one folder, which an untrusted pod writes. Nothing stays open between polls."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._heard_at: dict[int, float] = {}
        self._emptied = set[int]()
        """The ranks whose pipes have been read since their last heartbeat."""

    def poll(self, heard: Iterable[int], now_s: float) -> SilentRanks:
        """`heard` has the ranks of which a heartbeat has come since the last poll."""
        self._heard_at |= dict.fromkeys(heard, now_s)
        self._heard_at = {
            rank: at for rank, at in self._heard_at.items() if now_s - at < SILENT_AFTER_S
        }
        contents = self._read_silent()
        # What the first read finds may have been written before the process froze.
        refilled = (rank for rank, data in contents.items() if data and rank in self._emptied)
        gone = (rank for rank, data in contents.items() if data == b"")
        silent = SilentRanks(tuple(sorted(refilled)), tuple(sorted(gone)))
        self._emptied = set(contents)
        return silent

    def _read_silent(self) -> dict[int, bytes | None]:
        contents = {}
        with suppress(OSError), ExitStack() as closing:  # the pod may be being deleted
            folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            closing.callback(os.close, folder)
            for entry in itertools.islice(closing.enter_context(os.scandir(folder)), MAX_FILES):
                if (name := _NAME.fullmatch(entry.name)) and int(name[1]) not in self._heard_at:
                    contents[int(name[1])] = _read_pipe(folder, entry.name)
        return contents


def _read_pipe(folder: int, name: str) -> bytes | None:
    """Empty if it has no writer. None if its writer has written nothing, or if it is no pipe."""
    with suppress(OSError), ExitStack() as closing:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        pipe = os.open(name, flags, dir_fd=folder)
        closing.callback(os.close, pipe)
        if stat.S_ISFIFO(os.fstat(pipe).st_mode):
            return os.read(pipe, mmap.PAGESIZE)
    return None
