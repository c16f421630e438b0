"""Pods that something else runs. The test stands in for their owner, with its labels."""

import json

import pytest
import yaml

from harness import IDLE, Job, bare_pod, manifest_running, paceline, pod_spec
from manifests import FOREIGN_KINDS, foreign_job
from paceline.api.base import API_VERSION
from paceline_lab.paths import EXAMPLE

PODS = 3
# A TrainJob cannot be instrumented by a patch, so its script calls the library.
OBSERVED = """
import paceline_torch, torch.distributed as dist, train_ddp
start = dist.init_process_group
dist.init_process_group = lambda *args: (start(*args), paceline_torch.observe())
train_ddp.main()
"""


def attach(kubectl, kind, file, *flags):
    return paceline(kubectl, "attach", f"{kind}/ddp", "-f", file, *flags, piped=True)


def patched_pod_spec(kubectl, kind, file, template):
    """What the owner would make its pods from, once the user has followed the command's advice."""
    instrument = ["--instrument"] * (kind != "trainjob")
    patch = attach(kubectl, kind, file, "--patch", *instrument)
    local = "--local", "-f", file, "--type=json", "--output=json"
    spec = json.loads(kubectl("patch", *local, f"--patch={patch}"))["spec"]
    if kind == "pytorchjob":
        return spec["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]
    if kind == "vcjob":
        return spec["tasks"][0]["template"]["spec"]
    if kind == "jobset":
        return pod_spec(spec["replicatedJobs"][0]["template"])
    (part,) = pod_spec({"spec": spec["runtimePatches"][0]["trainingRuntimeSpec"]})["replicatedJobs"]
    added, pod = pod_spec(part["template"]), template["spec"]
    pod["volumes"] += added["volumes"]
    pod["containers"][0]["volumeMounts"] += added["containers"][0]["volumeMounts"]
    pod["containers"][0]["env"] += spec["trainer"]["env"]
    return pod


def start_gang(kubectl, spec, labels, script):
    meeting = {"clusterIP": "None", "selector": {"app": "pipeline"}}
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "ddp"}, "spec": meeting}
    kubectl.apply(service)
    for rank, own in enumerate(labels):
        flags = f"--nnodes={PODS}", f"--node-rank={rank}", "--master-addr=ddp-0.ddp"
        spec["containers"][0]["args"] = *flags, script, "--steps=5000"
        place = {"hostname": f"ddp-{rank}", "subdomain": "ddp"}
        kubectl.apply(bare_pod(f"ddp-{rank}", spec | place, own | {"app": "pipeline"}))


def watcher(kubectl, name, **labels):
    spec = {"attach": {"selector": {"matchLabels": labels}}}
    kind = {"apiVersion": API_VERSION, "kind": "TrainingJob"}
    return Job.apply(kubectl, kind | {"metadata": {"name": name}, "spec": spec})


@pytest.mark.slow
@pytest.mark.parametrize("kind", FOREIGN_KINDS)
def test_a_slow_rank_is_named_in_each_owners_pods_which_outlive_the_trainingjob(
    kubectl, tmp_path, kind
):
    code = f"--from-file={EXAMPLE.with_name('ddp')}", f"--from-literal=observed.py={OBSERVED}"
    kubectl("create", "configmap", "pipeline-code", *code)
    script = "/app/observed.py" if kind == "trainjob" else "/app/train_ddp.py"
    template = manifest_running("torchrun")["spec"]["template"]
    template["spec"]["containers"][0]["name"] = "node"
    owner, labels = foreign_job(kind, template, pods=PODS)
    (file := tmp_path / "owner.json").write_text(json.dumps(owner))
    start_gang(kubectl, patched_pod_spec(kubectl, kind, file, template), labels, script)

    job = Job.apply(kubectl, yaml.safe_load(attach(kubectl, kind, file)))
    job.wait_for_status(health="Healthy", ready=f"{PODS}/{PODS}")
    kubectl("exec", "ddp-1", "--", "sh", "-c", 'echo 1.5 > "$TMPDIR/slowdown"')

    (finding,) = job.wait_for("it is placed", lambda: [f for f in job.status.findings if f.pods])
    assert (finding.kind, finding.ranks, finding.pods) == ("Compute", (1,), ("ddp-1",))
    assert "StragglerPolicy observe" in job.condition("PolicyFound").message

    kubectl("delete", "trainingjob", job.name, "--cascade=foreground")
    for pod in kubectl.items("pods"):
        assert pod["status"]["phase"] == "Running"
        assert not {"ownerReferences", "finalizers", "deletionTimestamp"} & pod["metadata"].keys()
    assert len(kubectl.items("pods")) == PODS


def test_it_follows_its_owners_restart_and_a_second_claim_is_a_conflict(kubectl):
    pod = bare_pod("worker", pod_spec(manifest_running(*IDLE)), {"run": "llama"})
    first = watcher(kubectl, "first", run="llama")
    kubectl.apply(pod)
    first.wait_for_status(phase="Running")
    assert first.condition("Attached").reason == "NoTelemetryVolume"
    assert "`paceline attach` prints the patch" in paceline(kubectl, "doctor", fails=True)

    kubectl("delete", "pod", "worker")
    kubectl.apply(pod)
    first.wait_for_status(phase="Running", restarts=1)

    second = watcher(kubectl, "second", run="llama")
    second.wait_for_event("Conflict")
    assert "already the TrainingJob first's" in second.condition("Attached").message
    assert first.status.phase == "Running"

    kubectl("delete", "trainingjob", "first")
    second.wait_for_status(phase="Running")
