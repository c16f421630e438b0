"""Which links a rank measures, and in what order.

A node measures one link at a time, and both ends must come to it together. So links are put into
rounds, in each of which a node has at most one. There are as few rounds for 512 nodes as for 16.
"""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

from paceline.wire.links import Use
from paceline.wire.ring_order import ring_links, tree_links


class Ends(NamedTuple):
    """The global ranks at the two ends of a link. The first of each end speaks for it."""

    own: Sequence[int]
    theirs: Sequence[int]
    use: Use


def collective_links(nodes: Sequence[Sequence[int]], rank: int, trees: bool) -> list[Ends]:
    """The links of this rank's node in the ring, and in NCCL's trees, by round.

    Args:
        nodes: The group's global ranks, node by node.
    """
    uses: dict[tuple[int, int], Use] = dict.fromkeys(ring_links(len(nodes)), "ring")
    for pair in tree_links(len(nodes)) if trees else ():
        uses.setdefault(pair, "tree")

    own = next(position for position, ranks in enumerate(nodes) if rank in ranks)
    rounds_taken: list[set[int]] = [set() for _ in nodes]
    by_round = {}
    for (a, b), use in uses.items():
        taken = rounds_taken[a] | rounds_taken[b]
        number = next(each for each in count() if each not in taken)
        rounds_taken[a].add(number)
        rounds_taken[b].add(number)
        if own in (a, b):
            by_round[number] = Ends(nodes[own], nodes[b if own == a else a], use)
    return [by_round[number] for number in sorted(by_round)]


def transfer_links(rank: int, peers: Iterable[int]) -> list[Ends]:
    """The links to the ranks with which this one trades tensors, by round.

    No rank knows the others' peers. But a pipeline's stages lie at equal distances, so taking
    every other link first gives two rounds, however long it is.
    """

    def turn(peer: int) -> tuple[int, int]:
        distance = abs(peer - rank)
        return distance, min(peer, rank) // distance % 2

    return [Ends([rank], [peer], "transfers") for peer in sorted(peers, key=turn)]
