from datetime import timedelta

import pytest

from builders import NOW
from paceline.api.diagnosis import Baseline, Health
from paceline.api.job import TrainingJobStatus
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.base import Pace
from paceline.engine.step_time import with_step_time


@pytest.mark.parametrize(
    ("step_ms", "seconds_since_shown", "health", "shown"),
    [
        pytest.param(835, 60, Health.HEALTHY, ("800ms", "0%"), id="a small move"),
        pytest.param(860, 9, Health.HEALTHY, ("800ms", "0%"), id="too soon"),
        pytest.param(856, 10, Health.HEALTHY, ("856ms", "7%"), id="a real move"),
        pytest.param(1234, 10, Health.HEALTHY, ("800ms", "0%"), id="ahead of health"),
        pytest.param(1234, 1, Health.DEGRADED, ("1.23s", "54%"), id="along with health"),
        pytest.param(None, 1, Health.UNKNOWN, (None, None), id="no telemetry"),
    ],
)
def test_step_time_is_rewritten_only_for_a_reason(step_ms, seconds_since_shown, health, shown):
    old = TrainingJobStatus(
        health=Health.HEALTHY, step_time="800ms", slowdown="0%", baseline=Baseline(step_ms=800)
    )
    last_shown = NOW - timedelta(seconds=seconds_since_shown)

    steps_ms = [800, 800, 800, step_ms, step_ms]
    pace = step_ms and Pace(
        step_ms=step_ms, steps_ms=steps_ms, slow_at_times=False, slow_throughout=False
    )

    status = old.replace(health=health)
    new = with_step_time(status, old, pace, StragglerPolicySpec(), last_shown, NOW)

    assert (new.step_time, new.slowdown) == shown
