"""A vote among the ranks of one group, on the job's thread, through the job's store."""

import time
from collections.abc import Callable

from torch._C._distributed_c10d import Store

from paceline.wire.records import MAX_TEXT_LENGTH

_POLL_S = 0.01
_YES = "yes"


def first_objection(
    store: Store, ranks: int, patience_s: float, own: Callable[[], str | None] = lambda: ""
) -> str:
    """Returns the same on every rank that votes: "" if all agree in time, or else one objection.

    Args:
        store: Used for no other vote.
        own: This rank's objection, "" for none, or None while it does not know yet.
    """

    def decide(outcome: str) -> str:
        """The first outcome that any rank writes stands."""
        decided = store.compare_set("outcome", "", outcome[:MAX_TEXT_LENGTH]).decode()
        return "" if decided == _YES else decided

    deadline, has_voted = time.monotonic() + patience_s, False
    while not store.check(["outcome"]) and time.monotonic() < deadline:
        if not has_voted and (objection := own()) is not None:
            has_voted = True
            if objection or store.add("votes", 1) == ranks:
                return decide(objection or _YES)
        time.sleep(_POLL_S)
    return decide(f"not all ranks were ready within {patience_s:g} s")
