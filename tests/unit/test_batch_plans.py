"""How a step's samples are divided among ranks of unequal speed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.wire.batch_plan import MOST_TEAM_RANKS, cost, form_teams, plan_batch, unbalanced


@st.composite
def steps(draw):
    ranks = draw(st.integers(2, 9) | st.integers(MOST_TEAM_RANKS, 2 * MOST_TEAM_RANKS + 1))
    count, size = draw(st.integers(1, 9)), draw(st.integers(1, 20))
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


@pytest.mark.parametrize(("lockstep", "at_least"), [(False, 0.94), (True, 0.85)])
@pytest.mark.parametrize("slow", [[511], range(8)], ids=["a rank", "a node"])
def test_a_few_helpers_win_back_most_in_a_large_job(slow, lockstep, at_least):
    step = sizes, _, _ = ((8,) * 8,) * 512, tuple((rank, 2.0) for rank in slow), lockstep
    plan = plan_batch(*step)

    healthy, slowed = cost(unbalanced(sizes), sizes, (), lockstep), cost(unbalanced(sizes), *step)
    assert (slowed - cost(plan, *step)) / (slowed - healthy) >= at_least
    trades = {(piece.rank, runner) for runner, own in enumerate(plan) for piece in own}
    assert sum(giver != runner for giver, runner in trades) <= len(slow) * (MOST_TEAM_RANKS - 1)


@given(st.integers(2, 200), st.data())
def test_teams_are_small_and_apart_and_leave_no_helper_idle_that_has_a_place(ranks, data):
    factors = st.dictionaries(st.integers(0, ranks - 1), st.floats(1.01, 50), max_size=64)
    slow = data.draw(factors)
    teams = form_teams(ranks, tuple(slow.items()))

    members = [rank for team in teams for rank in team.ranks]
    assert len(set(members)) == len(members) == min(ranks, len(teams) * MOST_TEAM_RANKS)
    assert all(len(team.ranks) <= MOST_TEAM_RANKS for team in teams)
    assert sorted(rank for team in teams for rank in team.slow) == sorted(slow)


def test_the_slower_rank_has_more_helpers_where_they_are_scarce():
    far_slower, a_little_slower = form_teams(20, ((0, 1.2), (10, 4.0)))

    assert far_slower.slow == (10,)
    assert len(far_slower.ranks) > 2 * len(a_little_slower.ranks)
