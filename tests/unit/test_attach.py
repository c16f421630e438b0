"""Following pods that something else runs, and `paceline attach`."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from builders import NOW, pod, training_job
from captures import public_data
from manifests import FOREIGN_KINDS, foreign_job
from paceline.api import TrainingJob
from paceline.cli import app
from paceline.workload import attached

TEMPLATE = {"spec": {"containers": [{"name": "proxy"}, {"name": "pytorch"}]}}


def followed(*looks):
    attach = {"selector": {"matchLabels": {"app": "llama"}}}
    job = training_job(nodes=2, template=None, attach=attach)
    for pods in looks:
        job = job.replace(status=attached.follow(job, pods, NOW))
    return job.status


def attach(*arguments, job=None):
    source = ("-f", "-") if job else ()
    return CliRunner().invoke(app, ["attach", *arguments, *source], input=json.dumps(job))


def test_it_runs_once_all_pods_do_and_says_what_they_lack():
    assert followed([]).condition("Attached").reason == "NoPods"
    assert followed([pod(0)]).phase == "Pending"
    status = followed([pod(0), pod(1)])
    assert (status.phase, status.condition("Attached").reason) == ("Running", "NoTelemetryVolume")


@pytest.mark.parametrize("again", [pod(1, restarts=1), pod(2)], ids=["in place", "replaced"])
def test_its_owners_restart_is_a_new_attempt(again):
    status = followed([pod(0), pod(1)], *[[pod(0), again]] * 3)

    assert (status.phase, status.attempt) == ("Running", 2)


def test_it_succeeds_with_its_pods_and_leaves_failure_to_their_owner():
    gang = [pod(0), pod(1)]

    assert followed(gang, [pod(0, 0), pod(1)], [pod(0, 0), pod(1, 0)]).phase == "Succeeded"
    assert not followed(gang, *[[pod(0, 1), pod(1, 1)]] * 5).phase.ended


@pytest.mark.parametrize("kind", FOREIGN_KINDS)
def test_the_command_prints_a_job_that_selects_the_owners_pods_and_only_observes(kind):
    owner, labels = foreign_job(kind, TEMPLATE, pods=3)
    result = attach(f"{kind}/ddp", job=owner)
    job = TrainingJob.model_validate(yaml.safe_load(result.stdout))

    assert all(job.spec.attach.selector.match_labels.items() <= own.items() for own in labels)
    assert (job.policy, job.spec.nodes) == ("observe", 3)
    assert job.spec.trainer_container == ("node" if kind == "trainjob" else "pytorch")
    assert "paceline-telemetry" in result.stdout
    assert {
        step["op"] for step in yaml.safe_load(attach(f"{kind}/ddp", "--patch", job=owner).stdout)
    } == {"add"}


def spec_for(owner, body):
    return TrainingJob.model_validate(yaml.safe_load(attach(owner, job=body).stdout)).spec


@pytest.mark.parametrize(("version", "label"), [("v2beta1", "job-role"), ("v1", "replica-type")])
def test_each_version_of_mpijob_is_selected_by_its_own_labels(version, label):
    replicas = {role: {"replicas": 2, "template": TEMPLATE} for role in ("Launcher", "Worker")}
    body = {"apiVersion": f"kubeflow.org/{version}", "kind": "MPIJob", "metadata": {"name": "ddp"}}

    spec = spec_for("mpijob/ddp", body | {"spec": {"mpiReplicaSpecs": replicas}})

    (test,) = spec.attach.selector.match_expressions
    assert (test.key, test.values) == (f"training.kubeflow.org/{label}", ("worker",))


@pytest.mark.parametrize(
    "devices", [{"limits": {"nvidia.com/gpu": 8}}, {"claims": [{"name": "gpus"}]}], ids=str
)
def test_an_initializer_without_devices_is_no_rank(devices):
    def part(name, pods, resources):
        template = {"spec": {"containers": [{"name": name, "resources": resources}]}}
        return {"name": name, "template": {"spec": {"parallelism": pods, "template": template}}}

    body, _ = foreign_job("jobset", TEMPLATE)
    body["spec"]["replicatedJobs"] = [part("download", 1, {}), part("train", 4, devices)]

    spec = spec_for("jobset/ddp", body)

    assert (spec.nodes, spec.trainer_container) == (4, "train")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["ddp"], "KIND/NAME"),
        (["job/ddp"], "the kind must be one of"),
        (["jobset/other"], "It has ddp"),
        (["jobset/ddp", "--container=absent"], "does not have a container absent"),
    ],
)
def test_the_command_names_what_it_cannot_find(arguments, complaint):
    result = attach(*arguments, job=foreign_job("jobset", TEMPLATE)[0])

    assert result.exit_code == 1
    assert complaint in " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("number", "owner"),
    [("01", "pytorchjob/fast-llm"), ("04", "pytorchjob/my-job"), ("07", "jobset/llama3-70b")],
)
def test_the_command_reads_public_manifests(number, owner):
    (file,) = public_data("manifests").glob(f"{number}-*")
    job = TrainingJob.model_validate(yaml.safe_load(attach(owner, "-f", str(file)).stdout))

    assert owner.partition("/")[2] in job.spec.attach.selector.match_labels.values()


def printed(owner, *objects):
    listing = {"kind": "List", "items": objects}
    spec = yaml.safe_load(attach(owner, job=listing).stdout)["spec"]
    roles = [
        r for test in spec["attach"]["selector"].get("matchExpressions", ()) for r in test["values"]
    ]
    return spec, roles, attach(owner, "--patch", job=listing).stdout


@pytest.mark.parametrize("is_rank", [False, True])
def test_an_mpi_launcher_is_followed_if_it_is_a_rank(is_rank):
    replicas = {"Launcher": {"template": TEMPLATE}, "Worker": {"replicas": 3, "template": TEMPLATE}}
    spec = {"mpiReplicaSpecs": replicas, "slotsPerWorker": 8, "runLauncherAsWorker": is_rank}
    job = {"apiVersion": "kubeflow.org/v2beta1", "kind": "MPIJob", "metadata": {"name": "ddp"}}

    spec, roles, patch = printed("mpijob/ddp", job | {"spec": spec})

    assert (spec["nodes"], spec["processesPerNode"]) == (3 + is_rank, 8)
    assert (roles, "/Launcher/" in patch) == ([] if is_rank else ["worker"], is_rank)


def test_a_train_jobs_runtime_says_whether_its_launcher_is_a_rank():
    job, _ = foreign_job("trainjob", TEMPLATE, pods=4)
    runtime = job | {"kind": "ClusterTrainingRuntime", "metadata": job["spec"]["runtimeRef"]}
    runtime["spec"] = {"mlPolicy": {"mpi": {"runLauncherAsNode": True}}}

    spec, roles, patch = printed("trainjob/ddp", job, runtime)

    assert (spec["nodes"], roles, "name: launcher" in patch) == (4, ["launcher", "node"], True)
    assert "torch-distributed was not found" in attach("trainjob/ddp", job=job).stderr


@pytest.mark.parametrize("kind", FOREIGN_KINDS)
def test_a_job_with_a_generated_name_is_selected_by_a_label_that_the_patch_adds(kind):
    job = foreign_job(kind, TEMPLATE)[0] | {"metadata": {"generateName": "ddp-"}}

    spec, _, patch = printed(f"{kind}/ddp-", job)

    assert spec["attach"]["selector"]["matchLabels"] == {"paceline.dev/attach": "ddp"}
    assert "paceline.dev/attach: ddp" in patch


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"replicas": 2', '"replicas": "2"', "replicas: must be a whole number, not '2'"),
        ('"PyTorchJob"', '"PYTORCHJOB"', "It has PYTORCHJOB of kubeflow.org/v1, and no PyTorchJob"),
        ("pytorchReplicaSpecs", "replicaSpecs", "lacks the field 'pytorchReplicaSpecs'"),
    ],
)
def test_a_slip_in_the_owners_manifest_is_named(old, new, complaint):
    text = json.dumps(foreign_job("pytorchjob", TEMPLATE, pods=3)[0])
    assert complaint in attach("pytorchjob/ddp", job=json.loads(text.replace(old, new))).stderr
