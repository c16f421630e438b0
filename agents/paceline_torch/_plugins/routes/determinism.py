"""Takes a job off its route as soon as it asks for deterministic algorithms.

Every route sums in another order than the job's own group, and so gives other bits.
"""

import time

import torch
from torch._C._distributed_c10d import Store

from paceline_torch._measure.groups import Group

DETERMINISTIC = "the job asks for deterministic algorithms, and another route would change its bits"

PATIENCE_S = 5.0
_POLL_S, _MOST_VOTES = 0.01, 3
_LEAVE, _STAY = "leave", "stay"


class ExitVote:
    """Lets all ranks of a group leave its route at the same collective, or none.

    Only a rank that asks for deterministic algorithms votes, so other jobs pay nothing. If not all
    do, the route stays until the operator withdraws it, as it does on seeing the obstacle.
    """

    def __init__(self, group: Group, device: torch.device, store: Store) -> None:
        self._group, self._device, self._store = group, device, store
        self._collectives = 0
        self._votes_left, self._may_vote = _MOST_VOTES, True

    def begin_step(self) -> None:
        """A failed vote is held again in the next step, since a rank may have been late."""
        self._may_vote = self._votes_left > 0

    def all_leave(self) -> bool:
        """Whether to leave before the collective that is about to begin."""
        self._collectives += 1
        if not (self._may_vote and torch.are_deterministic_algorithms_enabled()):
            return False
        self._votes_left -= 1
        self._may_vote = False
        try:
            return self._vote(str(self._collectives)) == _LEAVE
        except RuntimeError:  # the store has gone, which a job that is training does not notice
            return False

    def _vote(self, key: str) -> str:
        """The first outcome that any rank writes stands."""
        store = self._store
        patience_s = min(PATIENCE_S, self._group.timeout(self._device).total_seconds() / 4)
        is_last = store.add(f"{key}/votes", 1) == self._group.ranks
        deadline = time.monotonic() + patience_s
        while not (is_last or store.check([key])) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return store.compare_set(key, "", _LEAVE if is_last else _STAY).decode()
