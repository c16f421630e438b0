"""The links of a ring and of NCCL's trees, and orders that keep slow pairs out of them."""

from itertools import combinations, permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.wire.ring_order import ring_links, ring_order, tree_links

# Each parent's children, as the comments in NCCL's trees.cc draw them.
NCCLS_TREES = {
    12: (
        {0: [8], 8: [4, 10], 4: [2, 6], 2: [1, 3], 6: [5, 7], 10: [9, 11]},
        {11: [3], 3: [1, 7], 7: [5, 9], 1: [0, 2], 5: [4, 6], 9: [8, 10]},
    ),
    13: (
        {0: [8], 8: [4, 12], 4: [2, 6], 12: [10], 2: [1, 3], 6: [5, 7], 10: [9, 11]},
        {1: [9], 9: [5, 0], 5: [3, 7], 0: [11], 3: [2, 4], 7: [6, 8], 11: [10, 12]},
    ),
}


def joined(order, trees):
    links = ring_links(len(order)) + (tree_links(len(order)) if trees else [])
    return {frozenset((order[a], order[b])) for a, b in links}


@pytest.mark.parametrize("count", NCCLS_TREES)
def test_the_trees_are_nccls(count):
    drawn = {
        tuple(sorted((parent, child)))
        for tree in NCCLS_TREES[count]
        for parent, children in tree.items()
        for child in children
    }
    assert set(tree_links(count)) == drawn


@given(
    st.integers(2, 6),
    st.sets(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=6),
    st.booleans(),
)
def test_an_order_is_found_whenever_one_exists(count, avoided, trees):
    slow = set(map(frozenset, avoided))

    order = ring_order(range(count), avoided, trees)

    if order:
        assert sorted(order) == list(range(count))
        assert slow.isdisjoint(joined(order, trees))
    else:
        assert all(slow & joined(each, trees) for each in permutations(range(count)))


@pytest.mark.parametrize("count", [4, 5, 8, 9, 16])
def test_any_one_pair_is_kept_out_of_the_trees_from_five_nodes_up(count):
    for pair in combinations(range(count), 2):
        order = ring_order(range(count), [pair], trees=True)
        if count == 4:
            assert order is None
        else:
            assert frozenset(pair) not in joined(order, trees=True)


@pytest.mark.parametrize("trees", [False, True])
def test_a_large_job_moves_only_a_few_nodes_and_those_not_far(trees):
    avoided = [(100, 101), (511, 0), (256, 384)]

    order = ring_order(range(512), avoided, trees)

    moves = [abs(node - position) for position, node in enumerate(order) if node != position]
    assert set(map(frozenset, avoided)).isdisjoint(joined(order, trees))
    assert len(moves) <= 2 * len(avoided)
    assert all(min(move, 512 - move) <= 3 for move in moves)
