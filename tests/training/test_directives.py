import os
import time

import pytest

from builders import problem
from paceline.pipeline import peak_activations, plan
from paceline.wire import channels
from ranks import (
    MICROBATCHES,
    STEPS_TO_AGREE,
    CheckedTraining,
    all_forwards_first,
    directive,
    one_at_a_time,
    publish,
)

ONE_AT_A_TIME, ALL_FORWARDS_FIRST = one_at_a_time(), all_forwards_first()
FOR_A_SLOW_LINK = plan(problem(3, MICROBATCHES, cap=MICROBATCHES, delays=[0, 60]))


def test_losses_and_gradients_match_one_process_across_plan_switches(gang):
    orders = [ALL_FORWARDS_FIRST, ONE_AT_A_TIME, FOR_A_SLOW_LINK, None]

    def work(_):
        training = CheckedTraining(max_activations=MICROBATCHES)
        training.run(2)
        for generation, order in enumerate(orders, 1):
            publish(directive(generation, order))
            training.run(STEPS_TO_AGREE + 1)

    gang.run(work)

    steps = gang.steps()
    assert {(step.directive.generation, step.directed_order) for step in steps} == {
        (0, None),
        *enumerate(orders, 1),
    }
    for records in gang.records():
        whole = (r.stage.order.replace("W", "").replace("B", "BW") for r in records)
        assert [r.stage.peak_activations for r in records] == list(map(peak_activations, whole))


def test_all_ranks_switch_at_one_step_however_far_apart_they_run(gang):
    def work(rank):
        training = CheckedTraining(max_activations=MICROBATCHES)
        for step in range(12):
            publish(directive(step + 1, [ALL_FORWARDS_FIRST, ONE_AT_A_TIME][step % 2]))
            time.sleep(0.05 * (step % 3 == rank))
            training.run(1)

    gang.run(work)

    plans = [step.directed_order for step in gang.steps()]
    assert set(plans) == {None, ALL_FORWARDS_FIRST, ONE_AT_A_TIME}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        pytest.param("{not json", "malformed: not JSON", id="malformed"),
        pytest.param("x" * 200_000, "malformed: longer than", id="huge"),
        pytest.param(directive(9, None, job_uid="other"), "stale: it is meant for an", id="job"),
        pytest.param(directive(9, None, attempt=2), "stale: it is meant for attempt", id="attempt"),
        pytest.param(directive(4, None), "stale: generation 4 is not after 5", id="generation"),
        pytest.param(directive(9, ("FBW",) * 3), "incomplete", id="incomplete"),
        pytest.param(directive(9, ALL_FORWARDS_FIRST), "over the cap", id="cap"),
        pytest.param(
            directive(9, None, delegated_links=[2]), "malformed: rank 2 has no", id="link"
        ),
        pytest.param(directive(9, None, delegated_links=[[0]]), "malformed: delegated", id="links"),
        pytest.param(
            directive(9, (*ONE_AT_A_TIME[:2], "FFBWBW" * 3)), "deadlock", id="deadlocking"
        ),
    ],
)
def test_a_bad_directive_is_refused_by_all_ranks_and_training_goes_on(gang, text, reason):
    def work(_):
        training = CheckedTraining(max_activations=3)
        for each in directive(5, ONE_AT_A_TIME), text, directive(6, None):
            publish(each)
            training.run(STEPS_TO_AGREE + 1)

    gang.run(work)

    *_, last = steps = gang.steps()
    refusing = [step for step in steps if step.directive.refusal]
    assert refusing
    for step in refusing:
        assert step.directive.refusal.reason.startswith(reason)
        assert step.directed_order == ONE_AT_A_TIME
    assert (last.directive.generation, last.directive.refusal) == (6, None)


def test_one_ranks_objection_stops_them_all(gang):
    def work(rank):
        if rank == 2:
            os.environ[channels.ATTEMPT_ENV] = "7"
        publish(directive(1, ONE_AT_A_TIME))
        CheckedTraining().run(STEPS_TO_AGREE + 1)

    gang.run(work)

    assert gang.steps()[-1].directive.refusal.reason == "stale: it is meant for attempt 1"
    assert not any(step.directed_order for step in gang.steps())
