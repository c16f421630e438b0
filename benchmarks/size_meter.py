"""Notes every request that one rank's Paceline makes of the job's store."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from torch._C._distributed_c10d import Store

Kind = Literal["write", "read", "poll", "decide", "count", "delete"]
"""A poll is a read that finds nothing new. How many there are depends on how long a wait lasts."""

_AGREEMENTS_THREAD = "paceline-agreement"


class Request(NamedTuple):
    kind: Kind
    key: str
    size_bytes: int
    """Of the key, and of the values that go to the store and come back."""
    holds_training: bool


class Share(NamedTuple):
    """What one directive takes of one rank."""

    requests: int
    """All but the polls."""
    polls: int
    size_bytes: int

    @classmethod
    def of(cls, log: Sequence[Request]) -> "Share":
        needed = [request for request in log if request.kind != "poll"]
        return cls(len(needed), len(log) - len(needed), sum(each.size_bytes for each in needed))

    @classmethod
    def greatest(cls, shares: Sequence["Share"]) -> "Share":
        return cls(*map(max, zip(*shares, strict=True)))


class MeteredStore(Store):
    """Passes each request on to a real store."""

    def __init__(self, store: Store, before_request: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._store = store
        self._before_request = before_request
        self._last_read: dict[str, bytes] = {}
        self.log: list[Request] = []

    def set(self, key: str, value: Any) -> None:
        self._before_request()
        self._store.set(key, value)
        self._note("write", key, len(value))

    def append(self, key: str, value: Any) -> None:
        self._before_request()
        self._store.append(key, value)  # type: ignore[attr-defined]
        self._note("write", key, len(value))

    def get(self, key: str) -> bytes:
        self._before_request()
        value = self._store.get(key)
        self._note("read", key, len(value))
        return value

    def compare_set(self, key: str, expected: Any, desired: Any) -> bytes:
        self._before_request()
        value = self._store.compare_set(key, expected, desired)
        if expected != desired:
            self._note("decide", key, len(desired) + len(value))
        else:  # which is how Paceline reads
            is_news = value != self._last_read.get(key, expected)
            self._last_read[key] = value
            self._note("read" if is_news else "poll", key, len(value))
        return value

    def add(self, key: str, value: int) -> int:
        self._before_request()
        total = self._store.add(key, value)
        self._note("count", key, 16)
        return total

    def deleteKey(self, key: str) -> bool:  # the name by which torch calls it
        self._before_request()
        was_there = self._store.delete_key(key)
        self._note("delete", key, 0)
        return was_there

    def _note(self, kind: Kind, key: str, value_bytes: int) -> None:
        holds_training = threading.current_thread().name != _AGREEMENTS_THREAD
        self.log.append(Request(kind, key, len(key) + value_bytes, holds_training))
