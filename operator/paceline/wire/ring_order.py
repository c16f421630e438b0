"""An order for a ring in which no slow pair are neighbours. The operator and the ranks share it."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise, permutations
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)

_ALL_TRIED_UP_TO = 8


def ring_order(nodes: Sequence[Node], avoided: Iterable[Iterable[Node]]) -> list[Node] | None:
    """None if none is found. It changes little, since neighbours often share a switch."""
    slow = set(map(frozenset, avoided))

    def is_slow(a: Node, b: Node) -> bool:
        return frozenset((a, b)) in slow

    def first_slow(order: Sequence[Node]) -> int | None:
        links = enumerate(pairwise([*order, order[0]]))
        return next((at for at, link in links if is_slow(*link)), None)

    # Reversing a stretch replaces the two links at its ends, as in 2-opt.
    order = list(nodes)
    while (at := first_slow(order)) is not None:
        a, b, *_ = order = order[at:] + order[:at]
        ends = range(2, len(order) - 1)
        end = next((e for e in ends if not (is_slow(a, order[e]) or is_slow(b, order[e + 1]))), 0)
        if not end:
            every = permutations(nodes) if len(nodes) <= _ALL_TRIED_UP_TO else ()
            return next((list(each) for each in every if first_slow(each) is None), None)
        order[1 : end + 1] = order[end:0:-1]
    return order
