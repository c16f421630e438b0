import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from builders import problem
from paceline.pipeline import PlanError, Problem, makespan, peak_activations, plan, validate


@st.composite
def problems(draw):
    stages = draw(st.integers(2, 6))

    def several(values, count=stages):
        return draw(st.tuples(*[values] * count))

    return Problem(
        microbatches=draw(st.integers(1, 12)),
        forward_ms=several(st.floats(0, 50)),
        backward_ms=several(st.floats(0, 50)),
        weight_ms=several(st.floats(0, 50)),
        link_delay_ms=several(st.floats(0, 200), stages - 1),
        max_activations=several(st.integers(1, 12)),
    )


def test_one_microbatch_crosses_each_link_twice():
    lone = problem(stages=3, microbatches=1, delays=[5, 7])

    assert makespan(lone, ("FBW",) * 3) == 3 * 20 + 3 * 20 + 2 * (5 + 7) + 20


def test_activations_are_held_until_the_weight_gradient():
    assert peak_activations("FBFBWW") == 2
    assert peak_activations("FBWFBW") == 1


@pytest.mark.parametrize(
    ("order", "complaint"),
    [
        (("FFBBWW",), "incomplete: it has 1 stages"),
        (("FFBBW", "FBWFBW"), "incomplete: stage 0"),
        (("FFBBWW", "FBWFBWX"), "incomplete: stage 1"),
        (("FFBBWW", "FFBBWW"), "over the cap: stage 1 would hold 2 activations of 1"),
        (("BFFBWW", "FBWFBW"), "deadlock: it would stop with stage 0 at B0, stage 1 at F0"),
        (("FFBBWW", "FWBFBW"), "deadlock"),
    ],
)
def test_an_unsafe_plan_is_refused_with_the_reason(order, complaint):
    with pytest.raises(PlanError, match=complaint):
        validate(Problem.even(2, [2, 1]), order)


def test_orders_that_are_sound_alone_can_deadlock_together():
    shape = Problem.even(2, [2, 2])
    validate(shape, ("FBWFBW", "FBWFBW"))
    validate(shape, ("FFBWBW", "FFBWBW"))

    with pytest.raises(PlanError, match="deadlock"):
        validate(shape, ("FBWFBW", "FFBWBW"))


@given(problems())
def test_every_plan_is_complete_within_its_caps_and_free_of_deadlock(any_problem):
    order = plan(any_problem)

    validate(any_problem, order)
    busiest = max(map(any_problem.microbatch_ms, range(any_problem.stages)))
    assert makespan(any_problem, order) >= any_problem.microbatches * busiest - 1e-6


def test_the_healthy_plan_leaves_the_last_stage_no_bubble():
    assert makespan(problem(), plan(problem())) == 3 * 20 + 12 * 60


@pytest.mark.parametrize("link", range(3))
def test_with_room_a_slow_link_costs_little_more_than_one_round_trip(link):
    slow = problem(cap=12, delays=[60 * (n == link) for n in range(3)])
    healthy_ms = makespan(problem(), plan(problem()))

    assert makespan(slow, plan(problem())) > healthy_ms + 2 * 120
    assert makespan(slow, plan(slow)) <= healthy_ms + 120


@pytest.mark.parametrize("cap", [1, 2, 3])
@pytest.mark.parametrize("delay", [0, 15, 60])
def test_small_plans_match_an_exhaustive_search(cap, delay):
    small = replace(problem(2, 3, cap, [delay]), forward_ms=(15.0, 20.0))

    def orders(done=""):
        f, b, w = map(done.count, "FBW")
        if w == 3:
            yield done
        for operation, allowed in ("F", f < 3 and f - w < cap), ("B", b < f), ("W", w < b):
            if allowed:
                yield from orders(done + operation)

    def cost(order):
        try:
            return makespan(small, order)
        except PlanError:
            return float("inf")

    assert cost(plan(small)) == min(map(cost, itertools.product(orders(), repeat=2)))
