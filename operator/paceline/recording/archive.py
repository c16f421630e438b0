"""Keeps the jobs' recordings in a folder, within limits. The oldest segments go first."""

import contextlib
import gzip
import os
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from paceline.recording.recorder import Chunk

_NAME = re.compile(r"(?P<number>\d{12})_(?P<uid>[-\w]+)\.jsonl\.gz")


def job_of_segment(file_name: str) -> str | None:
    """The job's UID, if the file is named as an archive names them."""
    return name["uid"] if (name := _NAME.fullmatch(file_name)) else None


class Archive:
    """Its methods block. A file is one segment, and any of a job's in order make a recording."""

    def __init__(self, folder: Path, limit_bytes: int, job_limit_bytes: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._limit, self._job_limit = folder, limit_bytes, job_limit_bytes
        self._lock = threading.Lock()
        self._sizes: dict[str, dict[Path, int]] = {}
        """By job, the oldest first."""
        self._next, self._total = 0, 0
        self.read_folder()

    def read_folder(self) -> None:
        """Takes over the segments that are there."""
        with self._lock:
            self._sizes, self._total = {}, 0
            for file in sorted(self._folder.iterdir()):
                with contextlib.suppress(FileNotFoundError):  # a leader has just dropped it
                    if name := _NAME.fullmatch(file.name):
                        size = file.stat().st_size
                        self._sizes.setdefault(name["uid"], {})[file] = size
                        self._next, self._total = int(name["number"]) + 1, self._total + size

    def keep(self, uid: str, chunks: Sequence[Chunk]) -> bool:
        """Whether more may follow. If not, the job must open a new segment. Raises OSError."""
        packed = [(gzip.compress(chunk.encode(), 1), bool(chunk.opening)) for chunk in chunks]
        with self._lock:
            for data, opens_segment in packed:
                self._make_room(uid, len(data))
                if opens_segment and len(data) <= min(self._limit, self._job_limit):
                    file = self._folder / f"{self._next:012}_{uid}.jsonl.gz"
                    self._sizes.setdefault(uid, {})[file], self._next = 0, self._next + 1
                if uid in self._sizes:
                    self._append(self._sizes[uid], data)
            return uid in self._sizes

    def read(self, uid: str) -> Iterator[bytes]:
        with self._lock:
            sizes = dict(self._sizes.get(uid, {}))
        for file, size in sizes.items():
            try:
                with file.open("rb") as segment:
                    yield segment.read(size)
            except FileNotFoundError:
                continue  # it has just made room

    def _append(self, sizes: dict[Path, int], data: bytes) -> None:
        latest = next(reversed(sizes))
        try:
            with latest.open("ab") as file:
                file.write(data)
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(latest, sizes[latest])  # a torn end would hide every later segment
            self._drop_oldest(self._eldest())  # the volume may be fuller than the limit supposes
            raise
        sizes[latest] += len(data)
        self._total += len(data)

    def _make_room(self, uid: str, more: int) -> None:
        while uid in self._sizes and sum(self._sizes[uid].values()) + more > self._job_limit:
            self._drop_oldest(uid)
        while self._sizes and self._total + more > self._limit:
            self._drop_oldest(self._eldest())

    def _eldest(self) -> str:
        return min(self._sizes, key=lambda uid: next(iter(self._sizes[uid])))

    def _drop_oldest(self, uid: str) -> None:
        sizes = self._sizes[uid]
        oldest = next(iter(sizes))
        oldest.unlink(missing_ok=True)
        self._total -= sizes.pop(oldest)
        if not sizes:
            del self._sizes[uid]
