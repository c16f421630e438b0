import itertools
import operator
from collections import deque
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from builders import problem
from paceline.analysis.plans.case import to_problem
from paceline.pipeline import (
    Gaps,
    PlanError,
    Problem,
    adaptra,
    count_links,
    interleaved_one_f_one_b,
    lower_bound,
    makespan,
    numbered,
    one_f_one_b_ms,
    pairings,
    peak_activations,
    placement_of,
    plan,
    slack,
    slack_needed,
    validate,
    zero_bubble,
)
from plan import CASE_FILES, INTERLEAVED_CASES, read_cases


@st.composite
def problems(draw):
    stages = draw(st.integers(1, 6))

    def several(values, count=stages):
        return draw(st.tuples(*[values] * count))

    # Whole numbers make the ties and the zeros that trip a search.
    times = draw(st.sampled_from([st.floats(0, 50), st.integers(0, 3)]))
    gaps = st.just(0) | times.map(lambda ms: 4 * ms)
    return Problem(
        microbatches=draw(st.integers(1, 12)),
        forward_ms=several(times),
        backward_ms=several(times),
        weight_ms=several(times),
        link_delay_ms=several(times.map(lambda ms: 4 * ms), stages - 1),
        link_gap_ms=several(st.builds(Gaps, gaps, gaps), stages - 1),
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
def test_every_plan_is_valid_and_lies_between_the_bound_and_adaptras(any_problem):
    order = plan(any_problem, effort=0.02)

    validate(any_problem, order)
    step_ms = makespan(any_problem, order)
    busiest = max(map(any_problem.microbatch_ms, range(any_problem.stages)))
    assert any_problem.microbatches * busiest - 1e-6 <= lower_bound(any_problem) <= step_ms + 1e-6
    assert step_ms <= makespan(any_problem, adaptra(any_problem)) + 1e-6


@given(problems())
def test_paired_transfers_never_deadlock_even_if_each_one_blocks(any_problem):
    order = plan(any_problem, effort=0)
    links = pairings(Problem.even(any_problem.microbatches, any_problem.max_activations), order)

    def transfers(stage):
        """As the executor posts them: each receive straight after the send before it."""
        ends = {"F": links[stage : stage + 1], "B": links[stage - 1 : stage] * bool(stage)}
        due = {"F": [link.upstream for link in ends["F"]], "B": [b.downstream for b in ends["B"]]}
        posted = {"F": 0, "B": 0}

        def receives(sending, sends_done):
            for counts in due[sending]:
                until = [*counts, any_problem.microbatches][sends_done]
                link, kind = (stage, "B") if sending == "F" else (stage - 1, "F")
                yield from ((link, kind, m) for m in range(posted[sending], until))
                posted[sending] = until

        yield from receives("B", 0)
        yield from receives("F", 0)
        for kind, microbatch in numbered(order[stage]):
            if kind != "W":
                opposite = "B" if kind == "F" else "F"
                assert not due[opposite] or posted[opposite] > microbatch, "its input is not posted"
                yield from ((stage - (kind == "B"), kind, microbatch) for _ in due[kind])
                yield from receives(kind, microbatch + 1)

    queues = [deque(transfers(stage)) for stage in range(any_problem.stages)]
    while met := [(a, b) for a, b in itertools.pairwise(queues) if a and b and a[0] == b[0]]:
        for queue in met[0]:
            queue.popleft()
    assert not any(queues)


def test_adaptras_worked_example():
    def with_delay(ms):
        return problem(cap=12, delays=[ms, 0, 0], operation_ms=10)

    fixed = zero_bubble(with_delay(0))

    assert [stage.index("B") for stage in fixed] == [7, 5, 3, 1]
    assert [makespan(with_delay(ms), fixed) for ms in (0, 10, 20)] == [390, 400, 440]
    assert makespan(with_delay(20), plan(with_delay(20))) == 410
    assert [slack_needed(with_delay(ms))[0] <= slack(fixed)[0] for ms in (10, 20)] == [True, False]


def test_a_serial_link_makes_transfers_queue():
    order = ("FFFBWBWBW", "FBWFBWFBW")
    latency = problem(2, 3, delays=[100], operation_ms=1)

    assert makespan(latency, order) == 211
    assert makespan(replace(latency, link_gap_ms=(Gaps(100, 100),)), order) == 405
    assert makespan(replace(latency, link_gap_ms=(Gaps(0, 50),)), order) == 305


@pytest.mark.parametrize("file", CASE_FILES)
def test_the_model_agrees_with_the_reference_figures(file):
    for case in read_cases(file):
        known, each = case["reference_ms"], to_problem(case)
        ours = {
            "1f1b": one_f_one_b_ms(each),
            "adaptra": makespan(each, adaptra(each)),
            "zero_bubble": makespan(each, zero_bubble(each)),
        }

        assert ours == ours | {name: known[name] for name in ours if name in known}, case["name"]
        assert lower_bound(each) <= known["best_known"]


@pytest.mark.parametrize("name", ["random20", "random32", "random44"])
def test_search_finds_optima_that_no_greedy_rule_does(name, monkeypatch):
    (case,) = (case for case in read_cases(CASE_FILES[1]) if case["name"] == name)
    tight, optimum = to_problem(case), case["reference_ms"]["best_known"]
    assert makespan(tight, plan(tight)) == optimum

    monkeypatch.setattr("paceline.pipeline.planner._SEARCH_BUDGET", 0)
    assert makespan(tight, plan(tight)) > optimum


def test_the_healthy_plan_leaves_the_last_stage_no_bubble():
    assert makespan(problem(), plan(problem())) == 3 * 20 + 12 * 60


@pytest.mark.parametrize("link", range(3))
def test_with_room_a_slow_link_costs_little_more_than_one_round_trip(link):
    slow = problem(cap=12, delays=[60 * (n == link) for n in range(3)])
    healthy_ms = makespan(problem(), plan(problem()))

    assert makespan(slow, plan(problem())) > healthy_ms + 2 * 120
    assert makespan(slow, plan(slow)) <= healthy_ms + 120


@pytest.mark.parametrize("cap", [1, 2, 3])
@pytest.mark.parametrize(("delay", "gap"), [(0, 0), (15, 0), (60, 0), (45, 45)])
def test_small_plans_match_an_exhaustive_search(cap, delay, gap):
    small = replace(
        problem(2, 3, cap, [delay]), forward_ms=(15.0, 20.0), link_gap_ms=(Gaps(gap, gap),)
    )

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

    best = min(map(cost, itertools.product(orders(), repeat=2)))
    assert lower_bound(small) <= cost(plan(small)) == best


@st.composite
def interleaved_problems(draw):
    ranks, chunks = draw(st.integers(1, 4)), draw(st.integers(2, 3))
    turn = list(range(ranks))
    flip = draw(st.sampled_from([1, -1]))
    placement = [rank for chunk in range(chunks) for rank in turn[:: flip**chunk]]
    times = draw(st.sampled_from([st.floats(0, 50), st.integers(0, 3)]))

    def several(values, count=ranks * chunks):
        return draw(st.tuples(*[values] * count))

    links, gaps = count_links(placement), st.just(0) | times
    return Problem(
        microbatches=draw(st.integers(1, 8)),
        forward_ms=several(times),
        backward_ms=several(times),
        weight_ms=several(draw(st.sampled_from([times, st.just(0)]))),
        link_delay_ms=several(times.map(lambda ms: 4 * ms), links),
        link_gap_ms=several(st.builds(Gaps, gaps, gaps), links),
        max_activations=several(st.integers(chunks, 16), ranks),
        stage_ranks=tuple(placement),
    )


@given(interleaved_problems())
def test_an_interleaved_plan_is_valid_and_never_worse_than_torchs_order(any_problem):
    order, stock = plan(any_problem, effort=0.02), interleaved_one_f_one_b(any_problem)

    validate(any_problem, order)
    assert placement_of(order) == any_problem.stage_ranks
    assert lower_bound(any_problem) <= makespan(any_problem, order) + 1e-6
    if stock and all(map(operator.le, map(peak_activations, stock), any_problem.max_activations)):
        assert makespan(any_problem, order) <= makespan(any_problem, stock) + 1e-6


def test_stages_that_share_a_link_share_its_queue():
    lone = replace(Problem.even(1, [2, 2], (0, 1, 0, 1)), weight_ms=(0,) * 4)
    assert makespan(lone.with_link(0, 10), ("F2FBW0BW", "F3FBW1BW")) == 8 + 6 * 10

    # Each way the link carries three transfers, and the first gives the others no rest.
    serial = lone.with_link(0, 0, Gaps(100, 0))
    assert makespan(serial, ("F2FBW0BW", "F3FBW1BW")) == 1 + 2 * 100 + 2


def test_a_cap_counts_all_of_a_ranks_stages():
    shape = Problem.even(2, [3, 4], (0, 1, 0, 1))

    with pytest.raises(PlanError, match="rank 0 would hold 4 activations of 3"):
        validate(shape, ("FF2FFBWBW0BWBW", "FF3FFBWBW1BWBW"))
    with pytest.raises(PlanError, match="incomplete: rank 0"):
        validate(shape, ("FF3FFBWBW0BWBW", "FF3FFBWBW1BWBW"))


@pytest.mark.parametrize("case", read_cases(INTERLEAVED_CASES)[::6], ids=lambda case: case["name"])
def test_no_interleaved_plan_or_bound_beats_what_the_solver_has_proven(case):
    each, known = to_problem(case), case["reference_ms"]

    assert lower_bound(each) <= known["best_known"]
    assert known["lower_bound"] <= makespan(each, plan(each, 0.3)) <= 1.05 * known["best_known"]
