"""Opens a file that may be gzip, and stops one that expands as no log or recording does."""

import gzip
import io
from pathlib import Path
from typing import Any

MOST_EXPANSION, _ALWAYS_UNPACKED_BYTES = 400, 32 * 2**20
PEEKED_BYTES = 8192
_GZIP_MAGIC = b"\x1f\x8b"


class _Unpacked(io.RawIOBase):
    def __init__(self, packed: io.BufferedReader) -> None:
        self._packed, self._file = packed, gzip.GzipFile(fileobj=packed)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._file.tell() > _ALWAYS_UNPACKED_BYTES + MOST_EXPANSION * self._packed.tell():
            raise OSError(f"it unpacks to more than {MOST_EXPANSION} times its size")
        return self._file.readinto1(buffer)

    def close(self) -> None:
        self._packed.close()
        super().close()


def open_unpacked(path: Path) -> io.BufferedReader:
    file: io.BufferedReader = io.BufferedReader(io.FileIO(path), PEEKED_BYTES)
    is_packed = file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
    return io.BufferedReader(_Unpacked(file), PEEKED_BYTES) if is_packed else file
