"""Deletes a directive's keys from the job's store, once no rank can need them.

A rank that is late must still find the directive and the outcome of each vote, however late it is.
So time plays no part. The ranks count themselves out of each directive, the last one announces that
it is closed, and then each deletes the keys that it has written.
"""

from collections import deque
from collections.abc import Collection
from contextlib import suppress

from paceline_torch._agreement.polling import read
from paceline_torch._agreement.run import Run

_CLOSED = "closed"
"""How many directives all ranks are done with. It is the one key that stays."""


class Sweeper:
    """Its methods run on the agreement's thread, and raise Ended once the run is over."""

    def __init__(self, name: str, run: Run) -> None:
        self._name = name
        self._run = run
        self._unswept = deque[tuple[int, Collection[str]]]()
        """This rank's keys, with the number of their directive."""

    @property
    def is_done(self) -> bool:
        return not self._unswept

    def leave(self, number: int, keys: Collection[str]) -> None:
        """This rank will read no more of that directive's keys, and has written these."""
        store, counter = self._run.store(self._name), f"{number}/left"
        if store.add(counter, 1) == self._run.ranks:
            store.set(_CLOSED, str(number + 1))
            keys = [*keys, counter]
        if keys:
            self._unswept.append((number, keys))

    def sweep(self) -> None:
        """Deletes this rank's keys of the directives that are closed."""
        if self.is_done:
            return
        store = self._run.store(self._name)
        closed = int(read(store, _CLOSED) or 0)
        while self._unswept and self._unswept[0][0] < closed:
            _, keys = self._unswept[0]
            with suppress(RuntimeError):  # not every kind of store can delete
                for key in keys:
                    store.delete_key(key)
            self._unswept.popleft()
