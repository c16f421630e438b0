"""What the ranks tell one another about one directive, through the job's own store.

Every wait is a series of short requests, so none holds the connection that the job also uses.
"""

import threading

from torch._C._distributed_c10d import PrefixStore, Store

from paceline.wire.directive import DirectiveError
from paceline.wire.records import MAX_TEXT_LENGTH
from paceline_torch._agreement import polling
from paceline_torch._agreement.run import Ended, Run

YES = "yes"
ABSENT = "absent:"
"""The code with which an outcome begins if some rank has not voted."""

ANSWER_S = 60.0


class Ballot:
    """Its methods raise Ended once the run is over.

    They are for the time until the directive has been applied or refused. When all ranks are past
    that, the keys that they have written are deleted.
    """

    def __init__(
        self, name: str, topic: str, run: Run, background: threading.Thread | None = None
    ) -> None:
        """
        Args:
            name: The agreement's.
            topic: Sets this ballot's keys apart from those of the agreement's other ballots.
            background: The thread in which a wait does not hold up training.
        """
        self._name = name
        self._topic = topic
        self._run = run
        self._background = background
        self._written: set[str] = set()
        self.rank = run.rank
        self.ranks = run.ranks

    def write(self, key: str, value: str) -> None:
        self._store().set(key, value)
        self._written.add(key)

    def read(self, key: str) -> str | None:
        value = polling.read(self._store(), key)
        return None if value is None else value.decode()

    def decide(self, key: str, value: str) -> str:
        """The first value that any rank gives stands. That one is returned."""
        decided = self._store().compare_set(key, "", value).decode()
        if decided == value:
            self._written.add(key)
        return decided

    def count(self, key: str) -> int:
        """Counts this rank in. Returns how many ranks have done so, which `read` also tells."""
        count = self._store().add(key, 1)
        if count == 1:
            self._written.add(key)
        return count

    def poll(self, key: str, limit_s: float) -> str | None:
        is_urgent = threading.current_thread() is not self._background
        poller = polling.Poller(self.ranks, limit_s, is_urgent=is_urgent)
        while (value := self.read(key)) is None and not poller.is_over:
            self._run.ended.wait(poller.next_pause_s())
        return value

    def vote(self, key: str, objection: str = "", limit_s: float | None = None) -> str:
        """YES if all ranks say so in time. Otherwise one objection, the same on every rank."""
        if objection:
            return self.decide(key, objection[:MAX_TEXT_LENGTH])
        votes = self.count(f"{key}/votes")
        if votes > self.ranks:  # these are the keys of an earlier run, whose outcome is not ours
            raise Ended
        if votes == self.ranks:
            return self.decide(key, YES)
        if outcome := self.poll(key, limit_s or ANSWER_S):
            return outcome
        missing = self.ranks - int(self.read(f"{key}/votes") or 0)
        return self.decide(key, f"{ABSENT} {missing} of {self.ranks} ranks did not answer in time")

    def meet(self, key: str) -> None:
        """Waits until all ranks have called it. Raises DirectiveError on all if some do not."""
        if (outcome := self.vote(key)) != YES:
            raise DirectiveError(outcome)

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
        """Every rank's word, by rank. What each rank reads grows with the job."""
        self._store().append(f"{key}/all", f"{self.rank}:{word} ")  # type: ignore[attr-defined]
        self._written.add(f"{key}/all")
        self.meet(key)
        words = dict(each.split(":") for each in (self.read(f"{key}/all") or "").split())
        return [words[str(rank)] for rank in range(self.ranks)]

    def store(self, name: str) -> Store:
        """A store through which the members of a new group find one another.

        It may be used as long as the group lasts, so whatever writes there deletes its own keys.
        """
        return PrefixStore(f"groups/{name}", self._store())

    def written_keys(self) -> list[str]:
        """The keys that this rank is to delete, as the agreement's part of the store names them."""
        return [f"{self._topic}/{key}" for key in self._written.copy()]

    def _store(self) -> Store:
        return self._run.store(f"{self._name}/{self._topic}")
