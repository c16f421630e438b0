"""A vote among the ranks of one group, on the job's thread, through the job's store."""

import time
from collections.abc import Callable
from contextlib import suppress

from torch._C._distributed_c10d import Store

from paceline.wire.records import MAX_TEXT_LENGTH
from paceline_torch._agreement.polling import Poller, read

_YES = "yes"
_OUTCOME, _VOTES, _LEFT = "outcome", "votes", "left"
_OWN_PERIOD_S = 0.01
"""How often a rank looks for its own answer. That costs the store nothing."""


def first_objection(
    store: Store,
    ranks: int,
    patience_s: float,
    own: Callable[[], str | None] = lambda: "",
    *,
    backs_off: bool = True,
) -> str:
    """Returns the same on every rank that votes: "" if all agree in time, or else one objection.

    The last rank to learn the outcome deletes the vote's keys. They stay until every rank has come.

    Args:
        store: Used for no other vote, and only once by each rank.
        own: This rank's objection, "" for none, or None while it does not know yet.
        backs_off: As for a Poller.
    """
    poller = Poller(ranks, patience_s, is_urgent=True, backs_off=backs_off)
    outcome = _outcome(store, ranks, poller, own)
    with suppress(RuntimeError):  # the outcome holds, whatever becomes of the store
        if store.add(_LEFT, 1) == ranks:
            for key in _OUTCOME, _VOTES, _LEFT:
                store.delete_key(key)
    return "" if outcome == _YES else outcome


def _outcome(store: Store, ranks: int, poller: Poller, own: Callable[[], str | None]) -> str:
    def decide(outcome: str) -> str:
        """The first outcome that any rank writes stands."""
        return store.compare_set(_OUTCOME, "", outcome[:MAX_TEXT_LENGTH]).decode()

    has_voted = False
    read_at = time.monotonic() + poller.next_pause_s()
    while not poller.is_over:
        if not has_voted and (objection := own()) is not None:
            has_voted = True
            if objection or store.add(_VOTES, 1) == ranks:
                return decide(objection or _YES)
        if (until_read_s := read_at - time.monotonic()) > 0:
            time.sleep(until_read_s if has_voted else min(until_read_s, _OWN_PERIOD_S))
        elif outcome := read(store, _OUTCOME):
            return outcome.decode()
        else:
            read_at = time.monotonic() + poller.next_pause_s()
    return decide(f"not all ranks were ready within {poller.limit_s:g} s")
