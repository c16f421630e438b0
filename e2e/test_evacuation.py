"""A restart away from the culprit, with a checkpoint where the job can save one."""

import sys

import pytest
import yaml

from harness import example_job, paceline
from paceline_lab.demo.run import STEP_LINE
from paceline_lab.host import run
from paceline_lab.paths import CHECKPOINT_EXAMPLE

pytestmark = pytest.mark.slow


@pytest.fixture
def checkpoints(lab, kubectl, tmp_path):
    """The lab's nodes share this machine's folders."""
    folder = tmp_path / "checkpoints"
    folder.mkdir()
    folder.chmod(0o777)
    volume = yaml.safe_load((CHECKPOINT_EXAMPLE / "lab-volume.yaml").read_text())
    volume["metadata"]["name"], volume["spec"]["hostPath"]["path"] = kubectl.namespace, str(folder)
    kubectl.apply(volume)
    yield folder
    kubectl("delete", "persistentvolume", kubectl.namespace, "--wait=false")


def losses(log):
    return {int(step): float(loss) for step, loss, _ in STEP_LINE.findall(log)}


def uninterrupted_losses(steps, folder):
    script = CHECKPOINT_EXAMPLE / "train_resumable.py"
    launch = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"
    flags = f"--folder={folder}", f"--steps={steps}", "--compute-ms=0"
    run(*launch, f"--log-dir={folder}", "--redirects=1", script, *flags)
    return [losses(log.read_text()) for log in sorted(folder.rglob("stdout.log"))]


def test_a_slow_node_is_evacuated_and_training_resumes_with_the_same_loss(
    kubectl, set_policy, checkpoints, fault, tmp_path
):
    policy = set_policy(remedies={"evacuate": {"restartCost": "3s"}})
    job = example_job(
        kubectl, CHECKPOINT_EXAMPLE, edit=lambda spec: spec.update(policy=policy, restartLimit=0)
    )
    assert "Checkpoints" in job.wait_for_status(health="Healthy").signals
    slow = job.nodes()[1]

    fault("slow-stage", slow, 2)
    job.wait_for_reasons("AwaitingApproval")
    assert f"take a checkpoint, and restart away from {slow}" in paceline(
        kubectl, "explain", job.name
    )
    assert not any(checkpoints.iterdir())

    assert "Asked all ranks for a checkpoint" in paceline(kubectl, "approve", job.name)
    job.wait_for_status(evacuations=1)
    job.wait_for_reasons("Verified")

    status = job.wait_for_status(health="Healthy")
    assert (status.phase, status.restarts, status.avoided_nodes) == ("Running", 0, (slow,))
    assert slow not in {pod["spec"]["nodeName"] for pod in job.pods(attempt=2)}
    assert not any(node["spec"].get("unschedulable") for node in kubectl.items("nodes"))
    resumed = [losses(job.log(rank, attempt=2)) for rank in range(3)]
    assert set(map(min, resumed)) == {job.remediations[0].status.applied_at_step}
    paceline(kubectl, "record", job.name, "-o", tmp_path / "evacuation.jsonl.gz")
    assert "exactly the live ones" in paceline(kubectl, "replay", tmp_path / "evacuation.jsonl.gz")

    kubectl("delete", "trainingjob", job.name)
    reference = uninterrupted_losses(max(map(max, resumed)) + 1, tmp_path / "reference")
    for own, expected in zip(resumed, reference, strict=True):
        # DDP lays out its first step's buckets differently, which can move the last printed digit.
        assert own == pytest.approx({step: expected[step] for step in own}, abs=1.5e-6)
