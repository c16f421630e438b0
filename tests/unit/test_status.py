from datetime import timedelta

import pytest

from builders import NOW, training_job
from paceline.api.diagnosis import Baseline, Health
from paceline.api.job import TrainingJobStatus
from paceline.controller import phases
from paceline.controller.step_time import with_step_time

RUNNING = {"phase": "Running", "baseline": {"stepMs": 800}}


def batch_job(*outcomes, **counts):
    conditions = [{"type": outcome, "status": "True"} for outcome in outcomes]
    return {"status": {"conditions": conditions, **counts}}


def failed_pod(name, at, code):
    ended = {"terminated": {"exitCode": code, "finishedAt": at}}
    return {
        "metadata": {"name": name},
        "spec": {"nodeName": f"node-of-{name}", "containers": [{"name": "trainer"}]},
        "status": {"containerStatuses": [{"name": "trainer", "state": ended}]},
    }


@pytest.mark.parametrize(
    ("progress", "phase"),
    [
        (batch_job(ready=3), "Pending"),
        (batch_job(ready=4), "Running"),
        (batch_job(ready=3, succeeded=1), "Running"),
        (batch_job("Complete"), "Succeeded"),
    ],
)
def test_the_phase_follows_the_whole_gang(progress, phase):
    assert phases.observe(training_job(), progress, [], NOW).phase == phase


def test_a_restart_waits_for_all_pods_and_names_the_one_that_failed_first():
    job = training_job(status=RUNNING)
    pods = [failed_pod("bystander", "10:00:05", 1), failed_pod("culprit", "10:00:01", 137)]

    stopping = phases.observe(job, batch_job("FailureTarget"), pods, NOW)
    assert stopping.restarts == 0

    restarted = phases.observe(job.replace(status=stopping), batch_job("Failed"), [], NOW)
    assert (restarted.phase, restarted.restarts, restarted.baseline) == ("Restarting", 1, None)
    assert "pod culprit on node-of-culprit exited with code 137" in restarted.last_failure


def test_the_restart_limit_fails_the_job():
    job = training_job(status=RUNNING | {"restarts": 2}, restartLimit=2)
    status = phases.observe(job, batch_job("Failed"), [], NOW)

    assert (status.phase, status.restarts, status.completion_time) == ("Failed", 2, NOW)


@pytest.mark.parametrize(
    ("step_ms", "seconds_since_shown", "health", "shown"),
    [
        pytest.param(835, 60, Health.HEALTHY, ("800ms", "0%"), id="a small move"),
        pytest.param(1234, 9, Health.HEALTHY, ("800ms", "0%"), id="too soon"),
        pytest.param(1234, 10, Health.HEALTHY, ("1.23s", "54%"), id="a real move"),
        pytest.param(1234, 1, Health.DEGRADED, ("1.23s", "54%"), id="along with health"),
        pytest.param(None, 1, Health.UNKNOWN, (None, None), id="no telemetry"),
    ],
)
def test_step_time_is_rewritten_only_for_a_reason(step_ms, seconds_since_shown, health, shown):
    old = TrainingJobStatus(
        health=Health.HEALTHY, step_time="800ms", slowdown="0%", baseline=Baseline(step_ms=800)
    )
    last_shown = NOW - timedelta(seconds=seconds_since_shown)

    new = with_step_time(old.replace(health=health), old, step_ms, last_shown, NOW)

    assert (new.step_time, new.slowdown) == shown
