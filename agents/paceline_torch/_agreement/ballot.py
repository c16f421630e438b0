"""What the ranks tell one another about one directive, through the job's own store.

Every wait is a series of short requests, so none holds the connection that the job also uses.
"""

import time

from torch._C._distributed_c10d import PrefixStore, Store

from paceline.wire.directive import DirectiveError
from paceline.wire.records import MAX_TEXT_LENGTH
from paceline_torch._agreement.run import Ended, Run

YES = "yes"
ABSENT = "absent:"
"""The code with which an outcome begins if some rank has not voted."""

ANSWER_S = 60.0
# All ranks together ask the store at most this often.
_REQUESTS_A_SECOND = 2000


class Ballot:
    """Its methods raise Ended once the run is over."""

    def __init__(self, name: str, run: Run) -> None:
        self._name = name
        self._run = run
        self._ranks = run.ranks
        self.rank = run.rank
        self.number = 0
        """Of the directive under discussion. Each has keys of its own."""
        self.period_s = run.ranks / _REQUESTS_A_SECOND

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
            self._run.ended.wait(max(self.period_s, min(waited / 10, 0.25)))
        return value

    def vote(self, key: str, objection: str = "", limit_s: float | None = None) -> str:
        """YES if all ranks say so in time. Otherwise one objection, the same on every rank."""
        if objection:
            return self.decide(key, objection[:MAX_TEXT_LENGTH])
        votes = self._store().add(f"{key}/votes", 1)
        if votes > self._ranks:  # these are the keys of an earlier run, whose outcome is not ours
            raise Ended
        if votes == self._ranks:
            return self.decide(key, YES)
        if outcome := self.poll(key, limit_s or ANSWER_S):
            return outcome
        missing = self._ranks - self._store().add(f"{key}/votes", 0)
        return self.decide(key, f"{ABSENT} {missing} of {self._ranks} ranks did not answer in time")

    def tell(self, key: str, peer: int, value: str) -> None:
        self.write(f"{key}/{self.rank}-{peer}", value)

    def hear(self, key: str, peer: int) -> str:
        if (theirs := self.poll(f"{key}/{peer}-{self.rank}", ANSWER_S)) is None:
            raise DirectiveError(f"{ABSENT} rank {peer} did not answer in time")
        return theirs

    def swap(self, key: str, peer: int, value: str) -> str:
        """Trade texts with one other rank, which must do the same."""
        self.tell(key, peer, value)
        return self.hear(key, peer)

    def gather(self, key: str, word: str) -> list[str]:
        """Every rank's word, by rank."""
        self._store().append(f"{key}/all", f"{self.rank}:{word} ")  # type: ignore[attr-defined]
        if (outcome := self.vote(key)) != YES:
            raise DirectiveError(outcome)
        words = dict(each.split(":") for each in (self.read(f"{key}/all") or "").split())
        return [words[str(rank)] for rank in range(self._ranks)]

    def store(self, name: str) -> Store:
        """A store through which the members of a new group find one another."""
        return PrefixStore(f"groups/{name}", self._store())

    def _store(self) -> Store:
        return self._run.store(f"{self._name}/{self.number}")
