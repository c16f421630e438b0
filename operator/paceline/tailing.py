"""Follows the telemetry files in a folder that an untrusted pod writes.

Only regular files are read, and no link is followed. Nothing stays open between polls, because
an open file keeps the kubelet from unmounting the volume, and so from deleting the pod.
"""

import contextlib
import ctypes
import itertools
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from paceline.wire.channels import INSPECTOR_SUFFIX, PULSES_SUFFIX, STEPS_SUFFIX

MAX_FILES = 256
MAX_READ_BYTES = 256 * 1024 * 1024
"""For one poll. A longer backlog is skipped, since only the latest steps matter."""

_BLOCK_BYTES = 1024 * 1024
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
        self.skipped_bytes = 0

    def poll(self) -> Iterator[tuple[str, bytes]]:
        """Blocks of the whole lines that are new since the last poll, each with its file's name.

        Inspector's come last. A file that needs less than its share leaves the rest to the others.
        """
        try:
            folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError:
            return  # the pod is being deleted
        try:
            with os.scandir(folder) as entries:
                names = [
                    entry.name
                    for entry in itertools.islice(entries, MAX_FILES)
                    if entry.name.endswith(_SUFFIXES) and entry.is_file(follow_symlinks=False)
                ]
            self._positions = {n: at for n, at in self._positions.items() if n in names}
            names.sort(key=lambda name: name.endswith(INSPECTOR_SUFFIX))
            left = MAX_READ_BYTES
            for done, name in enumerate(names):
                with contextlib.suppress(OSError):  # one bad file must not hide the others
                    for block in self._read(folder, name, left // (len(names) - done)):
                        left -= len(block)
                        yield name, block
        finally:
            os.close(folder)

    def _read(self, folder: int, name: str, most: int) -> Iterator[bytes]:
        # The pod may have swapped the file for a link or a pipe since it was listed.
        flags = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        try:
            file = os.open(name, os.O_RDWR | flags, dir_fd=folder)
        except PermissionError:
            file = os.open(name, os.O_RDONLY | flags, dir_fd=folder)
        try:
            info = os.fstat(file)
            if not stat.S_ISREG(info.st_mode):
                return
            at = self._positions.get(name)
            same_file = at and at.inode == info.st_ino and at.offset <= info.st_size
            # What an earlier agent has freed is a hole.
            offset = at.offset if at and same_file else os.lseek(file, 0, os.SEEK_DATA)
            start = max(offset, info.st_size - most)
            self.skipped_bytes += start - offset
            inside_a_line = start > offset
            while start < info.st_size:
                data = os.pread(file, min(_BLOCK_BYTES, info.st_size - start), start)
                whole = data.rfind(b"\n") + 1
                held_back = len(data[whole:].lstrip(b"\0"))
                if not (read := len(data) - held_back * (held_back <= _MAX_UNFINISHED_BYTES)):
                    return
                self._positions[name] = _Position(info.st_ino, start := start + read)
                # Free what was read. It reads as zeros afterwards.
                _libc.fallocate(file, _KEEP_SIZE | _PUNCH_HOLE, 0, start)
                first = data.find(b"\n") + 1 if inside_a_line else 0
                inside_a_line = inside_a_line and not whole
                if lines := data[first:whole].lstrip(b"\0"):
                    yield lines
        finally:
            os.close(file)
