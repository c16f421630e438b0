"""The store through which the members of one of Paceline's gloo groups find one another."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from torch._C._distributed_c10d import Store

from paceline_torch._agreement.polling import Poller


class Rendezvous(Store):
    """Stands between gloo and the job's store while a group connects.

    gloo would wait for a member's address on the job's connection, and so deadlock with the job's
    own `new_group()`. This store polls instead, and remembers what this rank has to delete.
    """

    def __init__(self, store: Store, ranks: int, timeout: timedelta) -> None:
        super().__init__()
        self._store = store
        self._ranks = ranks
        self._limit_s = timeout.total_seconds()
        self._known: dict[str, bytes] = {}
        self._written: list[str] = []

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self._store.set(key, value)  # type: ignore[arg-type]
        self._written.append(key)
        self._known[key] = value

    def get(self, key: str) -> bytes:
        if key not in self._known:
            value = Poller(self._ranks, self._limit_s, is_urgent=True).for_key(self._store, key)
            if value is None:
                raise RuntimeError(f"a rank has not joined the new group in {self._limit_s:g} s")
            self._known[key] = value
        return self._known[key]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def delete_own_keys(self) -> None:
        """Call it once this rank's peers have connected, or it no longer listens for them."""
        with suppress(RuntimeError):  # the store has gone, or is of a kind that cannot delete
            for key in self._written:
                self._store.delete_key(key)
