"""A job's phase, from the states that a kubelet and the control plane give its pods."""

from datetime import timedelta

import pytest

from builders import NOW, pod, training_job
from paceline.workload import phases

RUNNING = {"phase": "Running", "baseline": {"stepMs": 800}, "startTime": NOW}


def seen(job, *looks, apart_s=1):
    """The status after each set of pods has been seen in turn."""
    for number, pods in enumerate(looks):
        now = NOW + timedelta(seconds=number * apart_s)
        job = job.replace(status=phases.observe(job, {}, pods, now))
    return job.status


def disrupted(index, reason, exit_code=143):
    condition = {"type": "DisruptionTarget", "status": "True", "reason": reason}
    return pod(index, exit_code, conditions=[condition])


def unplaced(index):
    condition = {"type": "PodScheduled", "status": "False", "message": "Insufficient gpu"}
    waiting = pod(index, phase="Pending", containerStatuses=[], conditions=[condition])
    del waiting["spec"]["nodeName"]
    return waiting


@pytest.mark.parametrize(
    ("pods", "phase"),
    [
        ([pod(0), unplaced(1)], "Pending"),
        ([pod(0), pod(1)], "Running"),
        ([pod(0), pod(1, 0)], "Running"),
        ([pod(0, 0), pod(1, 0)], "Succeeded"),
    ],
)
def test_the_phase_follows_the_whole_gang(pods, phase):
    assert seen(training_job(nodes=2), pods).phase == phase


@pytest.mark.parametrize(("exit_code", "reason"), [(0, "Succeeded"), (1, "PodFailed")])
def test_a_proxy_that_a_webhook_has_put_first_does_not_hide_the_trainers_exit(exit_code, reason):
    meshed = pod(0, exit_code, phase="Running")
    meshed["spec"]["containers"].insert(0, {"name": "proxy"})
    meshed["status"]["containerStatuses"].insert(0, {"name": "proxy", "state": {"running": {}}})

    status = seen(training_job(RUNNING, nodes=1), [meshed])

    assert reason in {condition.reason for condition in status.conditions}


def test_a_restart_waits_for_all_pods_and_names_the_one_that_failed_first():
    job, failed = training_job(RUNNING), [pod(0, 1, "10:00:05"), pod(1, 137, "10:00:01")]

    assert seen(job, *[[*failed, pod(2)]] * 3).restarts == 0
    restarted = seen(job, [*failed, pod(2)], [*failed, pod(2, 143)])
    assert (restarted.phase, restarted.restarts, restarted.baseline) == ("Restarting", 1, None)
    assert "pod pod-1 on node-1 exited with code 137" in restarted.last_failure


def test_fifty_failures_at_once_are_one_restart():
    pods = [pod(index, 1) for index in range(50)]

    assert seen(training_job(RUNNING, nodes=50), pods, pods).attempt == 2


def test_a_plain_failure_spends_the_limit():
    status = seen(training_job(RUNNING | {"restarts": 2}, restartLimit=2), *[[pod(0, 1)]] * 2)

    assert (status.phase, status.restarts) == ("Failed", 2)


@pytest.mark.parametrize("peers_die_first", [False, True])
@pytest.mark.parametrize(
    "victim",
    [
        pytest.param(disrupted(0, "EvictionByEvictionAPI"), id="eviction"),
        pytest.param(disrupted(0, "PreemptionByScheduler"), id="preemption"),
        pytest.param(disrupted(0, "PreemptionByScheduler", 0), id="preemption with a clean exit"),
        pytest.param(disrupted(0, "TerminationByKubelet"), id="node shutdown"),
        pytest.param(pod(0, 1, reason="UnexpectedAdmissionError"), id="rejection by the node"),
    ],
)
def test_a_disruption_and_the_peers_that_die_of_it_are_free(victim, peers_die_first):
    first = [pod(0), pod(1, 1)] if peers_die_first else [victim, pod(1)]
    status = seen(training_job(RUNNING, nodes=2, restartLimit=0), first, [victim, pod(1, 1)])

    assert (status.phase, status.restarts, status.interruptions) == ("Restarting", 0, 1)


def test_a_pod_that_passes_its_own_limits_is_no_disruption():
    pods = [pod(0, 137, reason="Evicted", message="Usage of EmptyDir volume exceeds the limit")]

    assert seen(training_job(RUNNING, restartLimit=0), pods, pods).phase == "Failed"


@pytest.mark.parametrize(
    "stuck",
    [pod(0), pod(0, 137) | {"metadata": pod(0)["metadata"] | {"deletionTimestamp": "then"}}],
    ids=["seems to run", "failed and never deleted"],
)
def test_a_pod_on_a_lost_node_delays_the_next_attempt_by_a_minute_at_most(stuck):
    job, pods = training_job(RUNNING, nodes=2, restartLimit=0), [stuck, pod(1, 1)]
    status = seen(job, pods, pods, apart_s=60)

    assert (status.phase, status.interruptions) == ("Restarting", 1)
    assert phases.held_back(job.replace(status=status), pods, NOW + timedelta(seconds=60)) is None


def test_half_a_gang_is_freed_after_the_time_out_but_a_queued_one_waits_for_ever():
    job, half = training_job(nodes=2, startTimeout="10m"), [pod(0), unplaced(1)]
    assert "Insufficient gpu" in seen(job, half, half, apart_s=599).condition("Running").message

    status = seen(job, half, half, apart_s=600)
    assert (status.condition("Running").reason, status.attempt) == ("StartTimedOut", 2)
    assert timedelta(minutes=15) <= status.resting_until - NOW <= timedelta(minutes=20)
    assert seen(job, *[[unplaced(0), unplaced(1)]] * 2, apart_s=10**6).attempt == 1


def test_the_deadline_runs_from_the_first_start_and_suspending_resets_it():
    job, late = training_job(RUNNING, deadline="1h"), NOW + timedelta(hours=1)
    assert phases.by_order(job, True, late - timedelta(seconds=1)) is None
    assert phases.by_order(job, True, late).condition("Failed").reason == "DeadlineExceeded"

    paused = phases.by_order(job.replace(spec=job.spec.replace(suspend=True)), True, late)
    resumed = phases.by_order(job.replace(status=paused), False, late)
    assert (paused.phase, paused.completion_time, resumed.phase) == ("Suspended", None, "Pending")
    assert phases.by_order(job.replace(status=resumed), False, late) is None


def test_a_job_that_kueue_has_suspended_says_so_and_never_times_out():
    metadata = {"labels": {"kueue.x-k8s.io/queue-name": "gpus"}}
    status = phases.observe(
        training_job(), {"metadata": metadata, "spec": {"suspend": True}}, [], NOW
    )

    running = status.condition("Running")
    assert (running.reason, status.starting_since) == ("Queued", None)
    assert "until Kueue's queue gpus admits it" in running.message


def leaving(index, exit_code=None, created="2027-01-01T10:00:00Z"):
    body = pod(index, exit_code)
    body["metadata"] |= {"creationTimestamp": created, "deletionTimestamp": "then"}
    return body


def batch_job(suspend, has_been_suspended):
    status, at = str(has_been_suspended), "2027-01-01T11:00:00Z"
    condition = {"type": "Suspended", "status": status, "lastTransitionTime": at}
    return {"metadata": {}, "spec": {"suspend": suspend}, "status": {"conditions": [condition]}}


@pytest.mark.parametrize("exit_code", [None, 0, 143])
@pytest.mark.parametrize("pods_are_seen_first", [False, True])
def test_a_job_that_kueue_evicts_keeps_its_attempt_until_it_runs_again(
    exit_code, pods_are_seen_first
):
    job, old = training_job(RUNNING, nodes=2), [leaving(0), leaving(1, exit_code)]

    def look(suspend, has_been_suspended, pods):
        nonlocal job
        status = phases.observe(job, batch_job(suspend, has_been_suspended), pods, NOW)
        job = job.replace(status=status)
        return status.phase, status.condition("Running").reason, status.attempt

    if pods_are_seen_first:
        job = job.replace(status=phases.observe(job, {}, old, NOW))
    assert look(True, False, old) == ("Pending", "Requeued", 1)
    assert (job.status.baseline, job.status.start_time) == (None, None)
    assert look(True, True, old) == ("Pending", "Requeued", 1)
    assert look(False, True, old) == ("Pending", "Requeued", 1)
    assert look(False, False, [*old, pod(0)]) == ("Pending", "WaitingForPods", 1)
    assert look(False, False, [*old, pod(0), pod(1)]) == ("Running", "Started", 1)
    later = leaving(1, created="2027-01-01T11:00:00Z")
    assert look(False, False, [pod(0), later]) == ("Running", "Disrupted", 1)


def test_a_refusal_right_after_the_install_is_put_plainly():
    refusal = (
        'services "pipeline-1" is forbidden: cannot set blockOwnerDeletion in this case because '
        "cannot find RESTMapping for APIVersion paceline.dev/v1alpha1 Kind TrainingJob"
    )

    message = (
        phases.create_refused(training_job().status, refusal, NOW).condition("Running").message
    )

    assert "so soon after Paceline's install" in message
    assert "RESTMapping" not in message
