"""Tells every rank which ranks share a node."""

from paceline.wire.directive import DirectiveError
from paceline_torch._agreement.ballot import YES, Ballot

_IRREGULAR = "irregular"


def node_numbers(ballot: Ballot, own_node: str) -> list[int]:
    """Each rank's node, numbered in the order of their first ranks. All ranks call it at once.

    Launchers give every node equally many consecutive ranks. That takes a few short requests to
    confirm, whatever the job's size. Only in another layout does each rank read every rank's node.

    Args:
        own_node: A name with no space or colon in it.
    """
    ballot.count(f"nodes/ranks-on/{own_node}")
    ballot.meet("nodes/counted")
    ranks_here = int(ballot.read(f"nodes/ranks-on/{own_node}") or 1)
    is_usual_size = ballot.decide("nodes/size", str(ranks_here)) == str(ranks_here)
    is_in_place = ballot.decide(f"nodes/name/{ballot.rank // ranks_here}", own_node) == own_node

    outcome = ballot.vote("nodes/regular", "" if is_usual_size and is_in_place else _IRREGULAR)
    if outcome == YES:
        return [rank // ranks_here for rank in range(ballot.ranks)]
    if outcome != _IRREGULAR:
        raise DirectiveError(outcome)
    names = ballot.gather("nodes/names", own_node)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return [numbers[name] for name in names]
