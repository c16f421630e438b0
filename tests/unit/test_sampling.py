"""Which steps are timed and reported in detail."""

import pytest

from paceline.wire.sampling import STEPS_AFTER_A_MOVE, StepSampler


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
