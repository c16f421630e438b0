"""Takes a job off its route as soon as it asks for deterministic algorithms.

A route that sums in another order than the job's own group gives other bits.
"""

import torch
from torch._C._distributed_c10d import PrefixStore, Store

from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes.vote import first_objection

PATIENCE_S = 5.0
_MOST_VOTES = 3


class ExitVote:
    """Lets all ranks of a group leave its route at the same collective, or none.

    Only a rank that asks for deterministic algorithms votes, so other jobs pay nothing. If not all
    do, the route stays until the operator withdraws it, as it does on seeing the record.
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
        store = PrefixStore(str(self._collectives), self._store)
        patience_s = min(PATIENCE_S, self._group.timeout(self._device).total_seconds() / 4)
        try:
            return not first_objection(store, self._group.ranks, patience_s)
        except RuntimeError:  # the store has gone, which a job that is training does not notice
            return False
