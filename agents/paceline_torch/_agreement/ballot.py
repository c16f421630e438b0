"""What the ranks tell one another about one directive, through the job's own store.

No call waits without a limit, and none holds a connection to the store while it waits.
"""

import threading
import time
import weakref

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from paceline.wire.directive import DirectiveError
from paceline.wire.records import MAX_TEXT_LENGTH
from paceline_torch._c10d import own_store

YES = "yes"

ANSWER_S = 60.0
# All ranks together ask the store at most this often.
_REQUESTS_A_SECOND = 2000


class Ended(Exception):
    """The job has left its process group, or has dropped what was being directed."""


class Ballot:
    def __init__(self, name: str, closed: threading.Event) -> None:
        self._name, self._closed, self.number = name, closed, 0
        # A store that outlived its group would spoil the next one on the same port.
        self._world = weakref.ref(dist.group.WORLD)
        self.rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self.period_s = self._ranks / _REQUESTS_A_SECOND

    def write(self, key: str, value: str) -> None:
        self._store().set(key, value)

    def read(self, key: str) -> str | None:
        store = self._store()
        return store.get(key).decode() if store.check([key]) else None

    def decide(self, key: str, value: str) -> str:
        """The first value that any rank gives stands. That one is returned."""
        return self._store().compare_set(key, "", value).decode()

    def poll(self, key: str, limit_s: float) -> str | None:
        began = time.monotonic()
        while (value := self.read(key)) is None and (waited := time.monotonic() - began) < limit_s:
            self._closed.wait(max(self.period_s, min(waited / 10, 0.25)))
        return value

    def vote(self, key: str, objection: str = "", limit_s: float | None = None) -> str:
        """YES if all ranks say so in time. Otherwise one objection, the same on every rank."""
        if objection:
            return self.decide(key, objection[:MAX_TEXT_LENGTH])
        if self._store().add(f"{key}/votes", 1) == self._ranks:
            return self.decide(key, YES)
        if outcome := self.poll(key, limit_s or ANSWER_S):
            return outcome
        missing = self._ranks - self._store().add(f"{key}/votes", 0)
        return self.decide(key, f"absent: {missing} of {self._ranks} ranks did not answer in time")

    def tell(self, key: str, peer: int, value: str) -> None:
        self.write(f"{key}/{self.rank}-{peer}", value)

    def hear(self, key: str, peer: int) -> str:
        if (theirs := self.poll(f"{key}/{peer}-{self.rank}", ANSWER_S)) is None:
            raise DirectiveError(f"absent: rank {peer} did not answer in time")
        return theirs

    def swap(self, key: str, peer: int, value: str) -> str:
        """Trade texts with one other rank, which must do the same."""
        self.tell(key, peer, value)
        return self.hear(key, peer)

    def gather(self, key: str, word: str) -> list[str]:
        """Every rank's."""
        self._store().append(f"{key}/all", f"{self.rank}:{word} ")  # type: ignore[attr-defined]
        if (outcome := self.vote(key)) != YES:
            raise DirectiveError(outcome)
        words = dict(each.split(":") for each in (self.read(f"{key}/all") or "").split())
        return [words[str(rank)] for rank in range(self._ranks)]

    def store(self, name: str) -> Store:
        """Through which the members of a new group find one another."""
        return PrefixStore(f"groups/{name}", self._store())

    def _store(self) -> Store:
        if (
            self._closed.is_set()
            or not dist.is_initialized()
            or self._world() is not dist.group.WORLD
        ):
            raise Ended
        return own_store(f"{self._name}/{self.number}")
