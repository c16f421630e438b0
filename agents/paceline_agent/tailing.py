"""Follows the telemetry files in a folder that an untrusted pod writes.

Only regular files are read, and no link is followed. Nothing stays open between polls, because
an open file keeps the kubelet from unmounting the volume, and so from deleting the pod.
"""

import contextlib
import ctypes
import itertools
import os
import stat
from dataclasses import dataclass
from pathlib import Path

from paceline.wire.channels import TELEMETRY_SUFFIX
from paceline.wire.records import MAX_RECORD_BYTES

MAX_FILES = 128
MAX_READ_BYTES = 256 * 1024
"""For one file and poll. A longer backlog is skipped: only the latest steps matter."""

_KEEP_SIZE, _PUNCH_HOLE = 1, 2
_libc = ctypes.CDLL(None)
_libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


@dataclass(frozen=True)
class _Position:
    inode: int
    offset: int


class FolderTail:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._positions: dict[str, _Position] = {}

    def poll(self) -> list[bytes]:
        """The whole lines that are new since the last poll."""
        try:
            folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError:
            return []  # the pod is being deleted
        try:
            with os.scandir(folder) as entries:
                names = [
                    entry.name
                    for entry in itertools.islice(entries, MAX_FILES)
                    if entry.name.endswith(TELEMETRY_SUFFIX)
                    and entry.is_file(follow_symlinks=False)
                ]
            self._positions = {n: at for n, at in self._positions.items() if n in names}
            lines = []
            for name in names:
                with contextlib.suppress(OSError):  # one bad file must not hide the others
                    lines += self._read(folder, name)
            return lines
        finally:
            os.close(folder)

    def _read(self, folder: int, name: str) -> list[bytes]:
        # The pod may have swapped the file for a link or a pipe since it was listed.
        flags = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        try:
            file = os.open(name, os.O_RDWR | flags, dir_fd=folder)
        except PermissionError:
            file = os.open(name, os.O_RDONLY | flags, dir_fd=folder)
        try:
            info = os.fstat(file)
            if not stat.S_ISREG(info.st_mode):
                return []
            at = self._positions.get(name)
            same_file = at and at.inode == info.st_ino and at.offset <= info.st_size
            offset = at.offset if at and same_file else 0
            start = max(offset, info.st_size - MAX_READ_BYTES)

            data = os.pread(file, MAX_READ_BYTES, start)
            *lines, unfinished = data.split(b"\n")
            if start > offset and not data.startswith(b"\0"):
                del lines[:1]  # the skip landed inside a line
            held_back = len(unfinished.lstrip(b"\0"))
            end = start + len(data) - (held_back if held_back <= MAX_RECORD_BYTES else 0)
            self._positions[name] = _Position(info.st_ino, end)

            # Free what was read. It reads as zeros afterwards, which a restarted agent skips.
            _libc.fallocate(file, _KEEP_SIZE | _PUNCH_HOLE, 0, end)
            return list(filter(None, (line.lstrip(b"\0") for line in lines)))
        finally:
            os.close(file)
