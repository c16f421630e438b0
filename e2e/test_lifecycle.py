"""What ends, restarts, holds back and clears away a job, with real kubelets."""

import json
import re

import pytest

from harness import IDLE, Job, bare_pod, manifest_running, named, pod_spec
from paceline.api.base import ATTEMPT_LABEL, JOB_NAME_LABEL, JOB_UID_LABEL
from paceline.workload import pods as pod_facts

# As in a real gang, each fails as soon as it loses the other.
PAIRED = """
import os, signal, socket, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
port = int(os.environ["MASTER_PORT"])
link = socket.create_server(("", port)).accept()[0] if os.environ["RANK"] == "0" else None
while not link:
    try:
        link = socket.create_connection((os.environ["MASTER_ADDR"], port))
    except OSError:
        time.sleep(0.2)
print("met", flush=True)
link.recv(1)
sys.exit(1)
"""


def wait_until_met(job, attempt):
    job.wait_for_status(phase="Running", attempt=attempt)
    job.wait_for("they have met", lambda: all("met" in job.log(n, attempt) for n in range(2)))


def idle_pod(name, labels=None, **spec):
    return bare_pod(name, pod_spec(manifest_running(*IDLE)) | spec, labels or {})


@pytest.mark.parametrize(("code", "phase"), [(0, "Succeeded"), (3, "Failed")])
def test_the_trainers_exit_decides_and_a_sidecar_holds_nothing_afterwards(kubectl, code, phase):
    script = f"echo trained; exit {code}"
    manifest = manifest_running("sh", "-c", script, restartLimit=0, trainerContainer="trainer")
    containers = pod_spec(manifest)["containers"]
    containers.insert(0, containers[0] | {"name": "proxy", "command": IDLE})
    job = Job.apply(kubectl, manifest)

    job.wait_for_status(phase=phase)

    job.wait_for("no pod holds a node", lambda: not any(map(pod_facts.holds_node, job.pods())))
    logs = kubectl("logs", f"--selector={JOB_NAME_LABEL}", "-c", "trainer", "--ignore-errors")
    assert "trained" in logs


def test_a_users_variable_stands_once_is_reported_and_may_refer_to_pacelines(kubectl):
    manifest = manifest_running("sh", "-c", "echo $MEET", nodes=1)
    own = {"MASTER_PORT": "1234", "MEET": "$(MASTER_ADDR):$(MASTER_PORT)"}
    pod_spec(manifest)["containers"][0]["env"] += [{"name": k, "value": v} for k, v in own.items()]
    job = Job.apply(kubectl, manifest)

    job.wait_for_status(phase="Succeeded")

    names = [variable["name"] for variable in job.pods()[0]["spec"]["containers"][0]["env"]]
    assert len(names) == len(set(names))
    assert job.log(0) == "pipeline-1-0.pipeline-1:1234\n"
    assert job.story.count("VariablesOverridden") == 1
    assert "MASTER_PORT" in job.condition("Wired").message


@pytest.mark.slow
def test_two_pods_of_four_processes_are_ranks_0_to_7_whatever_else_has_their_labels(kubectl):
    command = "torchrun", "--no-python", "sh", "-c", "echo rank $RANK of $WORLD_SIZE"
    job = Job.apply(kubectl, manifest_running(*command, processesPerNode=4, suspend=True))
    own = {JOB_NAME_LABEL: job.name, JOB_UID_LABEL: job.body["metadata"]["uid"], ATTEMPT_LABEL: "1"}
    kubectl.apply(idle_pod("tensorboard", own))

    kubectl("wait", "--for=condition=Ready", "pod/tensorboard")

    job.edit(suspend=False)

    job.wait_for("it is not taken for an old pod", lambda: len(job.pods()) == 3, timeout_s=60)
    assert job.wait_for_status(phase="Succeeded").ready == "2/2"
    ranks = re.findall(r"rank (\d) of 8", job.log(0) + job.log(1))
    assert sorted(map(int, ranks)) == list(range(8))
    assert kubectl.get("pod", "tensorboard")["status"]["phase"] == "Running"


@pytest.mark.slow
def test_half_a_gang_says_why_is_freed_and_starts_by_itself_once_the_quota_allows(kubectl):
    kubectl("create", "quota", "pods", "--hard=pods=1")
    job = Job(kubectl)
    job.wait_for("the quota counts", lambda: kubectl.get("quota", "pods")["status"])
    Job.apply(kubectl, manifest_running(*IDLE, restartLimit=0, startTimeout="10s"))

    def refusal():
        return (running := job.condition("Running")) and "exceeded quota" in running.message

    job.wait_for("the server's message shows", refusal, timeout_s=5, period_s=0.2)
    job.wait_for_event("StartTimedOut")
    job.wait_for("its one pod is freed", lambda: not job.pods(attempt=1))

    kubectl("patch", "quota", "pods", '--patch={"spec": {"hard": {"pods": "2"}}}')
    assert job.wait_for_status(phase="Running").restarts == 0


def evict(kubectl, pod, _):
    name = pod["metadata"]["name"]
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{kubectl.namespace}/pods/{name}/eviction"
    kubectl("create", f"--raw={path}", "--filename=-", stdin=json.dumps(body))


def preempt(kubectl, pod, afterwards):
    """The example's anti-affinity leaves no room for both."""
    kubectl("create", "priorityclass", kubectl.namespace, "--value=1000")
    afterwards(lambda: kubectl("delete", "priorityclass", kubectl.namespace))
    there = {"kubernetes.io/hostname": pod["spec"]["nodeName"]}
    kubectl.apply(idle_pod("urgent", priorityClassName=kubectl.namespace, nodeSelector=there))


def take_out_of_service(kubectl, pod, afterwards):
    """As is done to a node that is shutting down."""
    taint = "taint", "node", pod["spec"]["nodeName"]
    kubectl(*taint, "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute")
    afterwards(lambda: kubectl(*taint, "node.kubernetes.io/out-of-service-"))


@pytest.mark.parametrize(
    ("disrupt", "reason"),
    [
        (evict, "EvictionByEvictionAPI"),
        pytest.param(preempt, "PreemptionByScheduler", marks=pytest.mark.slow),
        pytest.param(take_out_of_service, "DeletionByTaintManager", marks=pytest.mark.slow),
    ],
)
def test_a_disruption_restarts_the_gang_even_with_a_limit_of_zero(
    kubectl, request, disrupt, reason
):
    job = Job.apply(kubectl, manifest_running("python", "-c", PAIRED, restartLimit=0))
    wait_until_met(job, attempt=1)

    disrupt(kubectl, job.pods()[1], request.addfinalizer)

    wait_until_met(job, attempt=2)
    assert (job.status.restarts, job.status.interruptions) == (0, 1)
    assert reason in job.status.last_failure


@pytest.mark.slow
def test_a_lost_node_holds_up_no_restart_and_its_pod_cannot_join_when_it_returns(kubectl, fault):
    manifest = manifest_running("python", "-c", PAIRED, restartLimit=0)
    soon = {"key": "node.kubernetes.io/unreachable", "effect": "NoExecute", "tolerationSeconds": 0}
    pod_spec(manifest).update(tolerations=[soon], terminationGracePeriodSeconds=1)
    job = Job.apply(kubectl, manifest)
    wait_until_met(job, attempt=1)
    lost = job.pods()[1]

    fault("lose-node", lost["spec"]["nodeName"])

    job.wait_for("the next attempt is made", lambda: job.pods(attempt=2), timeout_s=180)
    wait_until_met(job, attempt=2)
    assert lost["metadata"]["uid"] in [pod["metadata"]["uid"] for pod in job.pods(attempt=1)]
    assert [service["metadata"]["name"] for service in kubectl.items("services")] == ["pipeline-2"]

    fault("clear")
    job.wait_for("the old pod is gone", lambda: not job.pods(attempt=1))
    kubectl("wait", "--for=condition=Ready", "nodes", "--all", "--timeout=2m")
    assert (job.status.phase, job.status.attempt, job.status.restarts) == ("Running", 2, 0)


@pytest.mark.parametrize("policy", ["Stop", pytest.param("Delete", marks=pytest.mark.slow)])
def test_the_clean_up_policy_holds_on_every_way_to_an_end(kubectl, policy):
    ends = {
        "Succeeded": ("exit 0", {}),
        "RestartLimitReached": ("exit 5", {"restartLimit": 0}),
        "DeadlineExceeded": (IDLE[-1], {"deadline": "2s"}),
    }
    jobs = {}
    for reason, (script, spec) in ends.items():
        manifest = manifest_running("sh", "-c", f"echo began; {script}", nodes=1, cleanUp=policy)
        manifest["spec"] |= spec
        jobs[reason] = Job.apply(kubectl, named(reason.lower(), manifest))

    for reason, job in jobs.items():
        job.wait_for_event(reason)
        if policy == "Stop":
            job.wait_for("it has stopped", lambda job=job: pod_facts.has_ended(job.pods()[0]))
            assert job.log(0) == "began\n"
        else:
            job.wait_for("its pod is gone", lambda job=job: not job.pods())

    failure = jobs["RestartLimitReached"].status.last_failure
    assert re.search(r"pod restartlimitreached-1-0-\w+ on \S+ exited with code 5", failure)
    assert len(kubectl.items("jobs,services")) == (6 if policy == "Stop" else 0)


def test_suspending_frees_every_pod_starts_no_ttl_and_spends_no_restart(kubectl):
    job = Job.apply(kubectl, manifest_running(*IDLE, restartLimit=0, ttlAfterFinished="1s"))
    job.wait_for_status(phase="Running")

    job.edit(suspend=True)
    job.wait_for("nothing is left", lambda: not kubectl.items("jobs,services,pods"))
    assert (job.status.phase, job.status.completion_time) == ("Suspended", None)

    job.edit(suspend=False)
    job.wait_for_status(phase="Running", attempt=2, restarts=0)


@pytest.mark.slow
def test_a_job_that_its_queue_suspends_keeps_its_batch_job_and_is_repaired_again(
    job, kubectl, fault
):
    def suspend(value):
        patch = json.dumps({"spec": {"suspend": value}})
        kubectl("patch", "job", f"{job.name}-1", "--type=merge", f"--patch={patch}")

    fault("delay", *job.nodes()[2:], "60ms")
    job.wait_for_status(remedy="ReplanPipeline")

    suspend(True)
    job.wait_for_status(phase="Pending", is_requeued=True, remedy=None)
    fault("clear")
    suspend(False)

    job.wait_for_status(phase="Running", health="Healthy", attempt=1)
    fault("delay", *job.nodes()[2:], "60ms")
    job.wait_for_status(health="Mitigated", remedy="ReplanPipeline", attempt=1)


@pytest.mark.slow
def test_a_namesake_starts_at_once_and_inherits_nothing(job, kubectl, fault):
    fault("delay", *job.nodes()[2:], "60ms")
    job.wait_for_status(remedy="ReplanPipeline")
    old = [pod["metadata"]["name"] for pod in job.pods()]
    stay = '--patch={"metadata": {"finalizers": %s}}'
    kubectl("patch", "pod", old[0], "--type=merge", stay % '["example.com/stuck"]')
    try:
        kubectl("delete", "trainingjob", job.name)
        kubectl.apply(manifest_running(*IDLE))

        status = job.wait_for_status(phase="Running", ready="2/2")
        new = [pod for pod in job.pods() if pod["metadata"]["name"] not in old]
        assert pod_facts.is_leaving(kubectl.get("pod", old[0]))
        assert (status.attempt, status.baseline, status.remedy, len(new)) == (1, None, None, 2)
        assert not any("paceline.dev/directive" in pod["metadata"]["annotations"] for pod in new)
    finally:
        kubectl("patch", "pod", old[0], "--type=merge", stay % "null")
