"""Jobs that are only watched: plain DDP with observe(), and replayed Inspector logs."""

import json

import pytest

from captures import CAPTURES
from harness import LAB_COMMAND, Job, manifest_running
from paceline_lab.host import run
from paceline_lab.paths import EXAMPLE

# Each line is written when its timestamp says, a little slower than it was captured.
REPLAY = """
import gzip, json, os, pathlib, time
rank, folder = os.environ["PET_NODE_RANK"], os.environ["NCCL_INSPECTOR_DUMP_DIR"]
(capture,) = pathlib.Path("/capture").glob(f"node{rank}-*")
with open(f"{folder}/{capture.stem}", "wb", buffering=0) as log:
    began = None
    for line in gzip.open(capture):
        at = 2e-6 * json.loads(line)["metadata"]["dump_timestamp_us"]
        began = began or time.monotonic() - at
        time.sleep(max(0, began + at - time.monotonic()))
        log.write(line)
time.sleep(600)
"""


def found(job):
    job.wait_for("something is placed", lambda: any(f.nodes for f in job.status.findings))
    job.wait_for_steps(8)
    (finding,) = job.status.findings
    return finding


@pytest.mark.slow
def test_an_unmodified_ddp_job_has_each_culprit_named(kubectl, fault):
    kubectl("apply", "--kustomize", EXAMPLE.with_name("ddp"))
    job = Job(kubectl, "ddp")
    status = job.wait_for_status(health="Healthy")
    assert (
        status.remedies[0].reason == "the job reports no schedule of torch.distributed.pipelining"
    )
    pods, nodes = [pod["metadata"]["name"] for pod in job.pods()], job.nodes()

    fault("slow-stage", nodes[1], 1.5)
    slowed = found(job)
    assert (slowed.kind, slowed.ranks, slowed.pods) == ("Compute", (1,), (pods[1],))
    assert slowed.cost_ms == pytest.approx(100, abs=30)
    fault("clear")
    job.wait_for_status(health="Healthy")

    fault("throttle", nodes[2], 20)
    throttled = found(job)
    assert (throttled.kind, throttled.nodes) == ("Network", (nodes[2],))
    assert throttled.port.startswith(f"{nodes[2]}/spine-")
    fault("clear")
    job.wait_for_status(health="Healthy")

    def signal_rank_3(name):
        children = "$(cat /proc/1/task/*/children)"  # torchrun's
        kubectl("exec", pods[3], "--", "sh", "-c", f"kill -{name} {children}")

    signal_rank_3("STOP")
    (frozen,) = job.wait_for("a hang is found", lambda: job.status.findings)
    assert (frozen.kind, frozen.ranks, frozen.nodes) == ("Hang", (3,), (nodes[3],))
    signal_rank_3("CONT")
    job.wait_for_status(health="Healthy")

    assert [finding.kind for finding in job.status.past_findings] == ["Compute", "Network", "Hang"]
    job.assert_never_interrupted()


@pytest.mark.parametrize("capture", ["st-230-late-verbose", "st-228-link"])
def test_a_replayed_capture_gets_the_same_finding_live_as_offline(kubectl, capture):
    analysis = run(LAB_COMMAND.with_name("paceline"), "analyze", "--json", CAPTURES / capture)
    (offline,) = json.loads(analysis)["findings"]
    kubectl("create", "configmap", "capture", f"--from-file={CAPTURES / capture}")
    manifest = manifest_running("python", "-c", REPLAY, nodes=4, inspector={"plugin": "/none.so"})
    pod = manifest["spec"]["template"]["spec"]
    pod["terminationGracePeriodSeconds"] = 1
    pod["volumes"].append({"name": "capture", "configMap": {"name": "capture"}})
    pod["containers"][0]["volumeMounts"].append({"name": "capture", "mountPath": "/capture"})
    job = Job.apply(kubectl, manifest)

    (live,) = job.wait_for("the fault has come and gone", lambda: job.status.past_findings)

    assert (live.kind, [f"node{rank}" for rank in live.ranks]) == (
        offline["kind"],
        offline["hosts"],
    )
    assert live.nodes == tuple(job.nodes()[rank] for rank in live.ranks)
    assert (live.first_step, live.last_step) == (offline["first_step"], offline["last_step"])
    assert (bool(live.likely), live.loss) == (offline["likely"], offline["loss"])
    job.wait_for_event(live.reason)  # events are written after the status
    assert sum(reason.startswith("Slow") for reason in job.story) == 1
