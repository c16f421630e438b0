"""How a step's samples are divided among ranks of unequal speed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.wire.batch_plan import cost, plan_batch, unbalanced


@st.composite
def steps(draw):
    ranks, count, size = draw(st.integers(2, 9)), draw(st.integers(1, 9)), draw(st.integers(1, 20))
    last = st.integers(1, size)
    sizes = tuple((size,) * (count - 1) + (draw(last),) for _ in range(ranks))
    factors = st.dictionaries(st.integers(0, ranks - 1), st.floats(1.01, 50), min_size=1)
    return sizes, tuple(draw(factors).items()), draw(st.booleans())


def samples(plan):
    pieces = (piece for own in plan for piece in own)
    return sorted((p.rank, p.microbatch, row) for p in pieces for row in range(p.start, p.stop))


@given(steps())
def test_every_sample_is_run_once_and_no_rank_skips_a_collective(step):
    sizes, _, lockstep = step
    plan = plan_batch(*step)
    assert samples(plan) == samples(unbalanced(sizes))
    assert all(0 < piece.size <= max(map(max, sizes)) for own in plan for piece in own)
    # Under DDP, a rank's last piece makes the one reduction. Under FSDP, every piece makes some.
    assert all(plan)
    assert not lockstep or len(set(map(len, plan))) == 1
    assert cost(plan, *step) <= cost(unbalanced(sizes), *step)


@pytest.mark.parametrize(
    ("factor", "lockstep", "at_least"),
    [(2, False, 0.8), (2, True, 0.65), (1.3, False, 0.7), (1.3, True, 0.5)],
)
def test_most_of_the_loss_is_won_back(factor, lockstep, at_least):
    step = sizes, _, _ = ((8,) * 8,) * 4, ((1, factor),), lockstep
    healthy, slow = cost(unbalanced(sizes), sizes, (), lockstep), cost(unbalanced(sizes), *step)
    assert (slow - cost(plan_batch(*step), *step)) / (slow - healthy) >= at_least
