"""Which steps are timed and reported in detail."""

import pytest

from paceline.telemetry.summary import PodTelemetry, Thinner
from paceline.wire.records import DirectiveState, Heartbeat, InForce, StepRecord
from paceline.wire.sampling import LARGE_JOB_RANKS, STEPS_AFTER_A_MOVE, StepSampler


@pytest.mark.parametrize(
    ("steps_ms", "alerts"),
    [
        pytest.param([100] * 50, False, id="steady"),
        pytest.param([100, 900] + [100] * 5, False, id="one pause"),
        pytest.param([110, 110], True, id="a move"),
        pytest.param([100 + step / 5 for step in range(60)], True, id="a creep"),
    ],
)
def test_detail_is_wanted_again_only_once_the_pace_has_moved(steps_ms, alerts):
    sampler = StepSampler()
    for ms in [100] * STEPS_AFTER_A_MOVE + steps_ms:
        sampler.note(ms)

    assert sampler.is_alert is alerts


def steps_sent(state_from_step_100, records_lead=0):
    """Those from step 100 to step 299 of a large job that keeps its pace."""
    thinner, sent = Thinner(), []
    facts = {"run": "0", "rank": 0, "world_size": LARGE_JOB_RANKS, "step_ms": 1000}
    for step in range(300):
        state = state_from_step_100 if step >= 100 else DirectiveState()
        record = StepRecord(step=step, directive=state, **facts)
        heartbeat = Heartbeat(pid=7, steps_done=max(0, step + 1 - records_lead), **facts)
        sent += thinner.thin(PodTelemetry([record], [heartbeat])).records
    return [record.step for record in sent if record.step >= 100]


@pytest.mark.parametrize("records_lead", [0, 1])
def test_a_large_job_that_keeps_its_pace_reports_one_step_in_64(records_lead):
    assert steps_sent(DirectiveState(), records_lead) == [128, 192, 256]


def test_a_probe_or_a_withdrawal_is_followed_by_a_few_steps_in_full():
    ended = DirectiveState(generation=2, since_step=100, instructions=())

    assert steps_sent(ended) == [*range(100, 99 + STEPS_AFTER_A_MOVE), 128, 192, 256]


def test_every_step_is_reported_while_a_remedy_is_in_force():
    rerouted = DirectiveState(generation=1, instructions=(InForce("multipath", "job-r1", 100),))

    assert steps_sent(rerouted) == [*range(100, 300)]
