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

from paceline.wire.channels import INSPECTOR_SUFFIX, PULSES_SUFFIX, STEPS_SUFFIX

MAX_FILES = 256
MAX_READ_BYTES = 32 * 1024 * 1024
"""For one poll, shared by the files. A longer backlog is skipped: only the latest steps matter."""

_SUFFIXES = STEPS_SUFFIX, PULSES_SUFFIX, INSPECTOR_SUFFIX
_MAX_UNFINISHED_BYTES = 64 * 1024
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

    def poll(self) -> dict[str, bytes]:
        """For each file, the whole lines that are new since the last poll."""
        try:
            folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError:
            return {}  # the pod is being deleted
        try:
            with os.scandir(folder) as entries:
                names = [
                    entry.name
                    for entry in itertools.islice(entries, MAX_FILES)
                    if entry.name.endswith(_SUFFIXES) and entry.is_file(follow_symlinks=False)
                ]
            self._positions = {n: at for n, at in self._positions.items() if n in names}
            blocks = {}
            for name in names:
                with contextlib.suppress(OSError):  # one bad file must not hide the others
                    blocks[name] = self._read(folder, name, MAX_READ_BYTES // len(names))
            return blocks
        finally:
            os.close(folder)

    def _read(self, folder: int, name: str, most: int) -> bytes:
        # The pod may have swapped the file for a link or a pipe since it was listed.
        flags = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        try:
            file = os.open(name, os.O_RDWR | flags, dir_fd=folder)
        except PermissionError:
            file = os.open(name, os.O_RDONLY | flags, dir_fd=folder)
        try:
            info = os.fstat(file)
            if not stat.S_ISREG(info.st_mode):
                return b""
            at = self._positions.get(name)
            same_file = at and at.inode == info.st_ino and at.offset <= info.st_size
            offset = at.offset if at and same_file else 0
            start = max(offset, info.st_size - most)

            data = os.pread(file, info.st_size - start, start)
            lines, newline, unfinished = data.rpartition(b"\n")
            lines += newline
            if start > offset and not data.startswith(b"\0"):
                lines = lines.partition(b"\n")[2]  # the skip landed inside a line
            held_back = len(unfinished.lstrip(b"\0"))
            end = start + len(data) - (held_back if held_back <= _MAX_UNFINISHED_BYTES else 0)
            self._positions[name] = _Position(info.st_ino, end)

            # Free what was read. It reads as zeros afterwards, which a restarted agent skips.
            _libc.fallocate(file, _KEEP_SIZE | _PUNCH_HOLE, 0, end)
            return lines.lstrip(b"\0")
        finally:
            os.close(file)
