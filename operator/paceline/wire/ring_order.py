"""Which nodes a collective joins, and an order of the nodes in which it joins no slow pair.

The operator and the ranks share it. Every backend has a ring in the nodes' order. NCCL also lays
two binary trees over that order, and sends most all-reduces over those.
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import permutations
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)
Pair = tuple[int, int]
"""Two positions in the order, the lower first."""

_ALL_TRIED_UP_TO = 8


def ring_links(count: int) -> list[Pair]:
    """The pairs that a ring of this many nodes joins, in the ring's order."""
    return _distinct((position, (position + 1) % count) for position in range(count))


def tree_links(count: int) -> list[Pair]:
    """The pairs that NCCL's two trees join, as `ncclGetDtree` builds them.

    The second tree is the first one's mirror image, or, for an odd count, the first moved by one.
    """
    first = [(child, _parent(child, count)) for child in range(1, count)]
    if count % 2:
        second = [((a + 1) % count, (b + 1) % count) for a, b in first]
    else:
        second = [(count - 1 - a, count - 1 - b) for a, b in first]
    return _distinct([*first, *second])


def ring_order(
    nodes: Sequence[Node], avoided: Iterable[Iterable[Node]], trees: bool = False
) -> list[Node] | None:
    """An order in which no avoided pair is joined, or None if none is found.

    It moves few nodes, and those not far, since neighbours often share a switch.

    Args:
        trees: Whether the pairs must be kept apart in NCCL's trees too. With four nodes or
            fewer, the ring and the trees join all pairs.
    """
    slow = set(map(frozenset, avoided))
    links = _distinct([*ring_links(len(nodes)), *(tree_links(len(nodes)) if trees else ())])
    neighbours: list[list[int]] = [[] for _ in nodes]
    for a, b in links:
        neighbours[a].append(b)
        neighbours[b].append(a)

    def slow_links_at(order: Sequence[Node], *positions: int) -> int:
        ends = ((order[at], order[other]) for at in positions for other in neighbours[at])
        return sum(1 for pair in ends if frozenset(pair) in slow)

    def first_slow(order: Sequence[Node]) -> Pair | None:
        return next(((a, b) for a, b in links if frozenset((order[a], order[b])) in slow), None)

    def swap_an_end(order: list[Node], link: Pair) -> bool:
        """Makes the nearest swap that leaves fewer slow links, if there is any."""
        for distance in range(1, len(order)):
            for end, offset in (link[1], distance), (link[0], -distance):
                other = (end + offset) % len(order)
                before = slow_links_at(order, end, other)
                order[end], order[other] = order[other], order[end]
                if slow_links_at(order, end, other) < before:
                    return True
                order[end], order[other] = order[other], order[end]
        return False

    order = list(nodes)
    while link := first_slow(order):
        if not swap_an_end(order, link):
            every = permutations(nodes) if len(nodes) <= _ALL_TRIED_UP_TO else ()
            return next((list(each) for each in every if not first_slow(each)), None)
    return order


def _parent(position: int, count: int) -> int:
    """In the first tree. Odd positions are its leaves, and each trailing zero is a level up."""
    lowest_bit = position & -position
    without_it = position - lowest_bit
    parent = without_it | (2 * lowest_bit)
    return parent if parent < count else without_it


def _distinct(pairs: Iterable[Pair]) -> list[Pair]:
    return list(dict.fromkeys((min(a, b), max(a, b)) for a, b in pairs if a != b))
