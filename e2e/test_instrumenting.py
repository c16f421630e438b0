"""spec.instrument, in images that know nothing of Paceline."""

import json
import sysconfig

import pytest
import yaml

from harness import Job, bare_pod, example_manifest, paceline, pod_spec
from manifests import foreign_job
from paceline_lab.install import NAMESPACE, install_paceline
from paceline_lab.paths import EXAMPLE

DDP = EXAMPLE.with_name("ddp") / "train_ddp.py"
TRAIN = "torchrun", "/app/train_ddp.py", "--steps=5000"
OWN_FILES = {
    "/opt/own/sitecustomize.py": b"import builtins; builtins.GREETING = 'own sitecustomize'",
    "/opt/own/main.py": (
        b"import os, own_module, runpy; print(GREETING); print(os.environ['data.root-folder'])\n"
        b"runpy.run_path('/app/train_ddp.py', run_name='__main__')"
    ),
    "/opt/more/own_module.py": b"print('own PYTHONPATH')",
}


def ddp_job(**container):
    manifest = example_manifest(nodes=2)
    pod_spec(manifest)["containers"][0].update({"command": TRAIN} | container)
    return manifest


@pytest.mark.parametrize(
    "own_command",
    [True, pytest.param(False, marks=pytest.mark.slow)],
    ids=["command", "entry point"],
)
def test_an_images_own_pythonpath_and_sitecustomize_keep_working(kubectl, image, own_command):
    command = ["torchrun", "/opt/own/main.py", "--steps=5000"]
    path = ["PYTHONPATH=/opt/own:/opt/more"]
    tag = image("own-path", files=OWN_FILES, variables=path, command=command)

    manifest = ddp_job(image=tag, command=command if own_command else None)
    variables = pod_spec(manifest)["containers"][0].setdefault("env", [])
    variables.append({"name": "data.root-folder", "value": "own variable"})
    if not own_command:
        variables.append({"name": "PYTHONPATH", "value": "/opt/own:/opt/more"})

    job = Job.apply(kubectl, manifest, DDP)

    job.wait_for("its steps are heard", lambda: "StepTimes" in job.status.signals)
    job.wait_for_event("BaselineLearned")
    assert job.condition("Instrumented").status == "True"
    assert "own PYTHONPATH\nown sitecustomize\nown variable\n" in job.log(0)
    job.assert_never_interrupted()


@pytest.mark.parametrize(
    ("damage", "lines"),
    [
        ("echo 'def (' > paceline_torch/_c10d.py", 1),
        pytest.param("rm -r paceline paceline_torch", 0, marks=pytest.mark.slow),
    ],
    ids=["corrupt", "missing"],
)
def test_a_library_that_is_broken_on_one_node_costs_no_step(kubectl, damage, lines):
    manifest = example_manifest(nodes=2)
    pod = pod_spec(manifest)
    script = f'cd /library; [ "$JOB_COMPLETION_INDEX" = 0 ] || {damage}'
    mounts = [{"name": "paceline-library", "mountPath": "/library"}]
    vandal = {"name": "vandal", "command": ["sh", "-c", script], "volumeMounts": mounts}
    pod["initContainers"] = [pod["containers"][0] | vandal]

    job = Job.apply(kubectl, manifest)
    job.wait_for_status(phase="Running")
    job.wait_for_steps(6)

    told = [job.log(index).count("Paceline is off in this process") for index in (0, 1)]
    assert told == [0, lines]
    assert job.status.health == "Unknown"
    job.assert_never_interrupted()


@pytest.mark.slow
def test_an_image_with_no_shell_is_instrumented(kubectl, image):
    job = Job.apply(kubectl, ddp_job(image=image("no-shell", shell=False)), DDP)

    job.wait_for("its steps are heard", lambda: "StepTimes" in job.status.signals)
    job.wait_for_event("BaselineLearned")
    job.assert_never_interrupted()


@pytest.mark.slow
def test_an_entry_point_with_an_unknown_pythonpath_runs_uninstrumented(kubectl, image):
    manifest = ddp_job(image=image("entry-point", command=TRAIN), command=None)

    job = Job.apply(kubectl, manifest, DDP)
    job.wait_for_status(phase="Running")
    job.wait_for("it trains", lambda: "step 3" in job.log(0))

    assert job.condition("Instrumented").reason == "NoCommand"
    job.assert_never_interrupted()


@pytest.mark.slow
def test_an_image_with_no_python_on_its_path_runs_uninstrumented(kubectl):
    torchrun = f"{sysconfig.get_path('scripts')}/torchrun"
    manifest = ddp_job(command=[torchrun, *TRAIN[1:]])
    pod_spec(manifest)["containers"][0]["env"].append({"name": "PATH", "value": "/absent"})

    assert_restarts_without_the_library(Job.apply(kubectl, manifest, DDP), "NoPython")


@pytest.mark.slow
def test_a_job_starts_although_the_librarys_image_cannot_be_pulled(cluster, kubectl):
    system, operator = cluster.within(NAMESPACE), "deployment/paceline-operator"
    arguments = "/spec/template/spec/containers/0/command/-"
    patch = [{"op": "add", "path": arguments, "value": "--library-image=localhost/absent:test"}]
    manifest = ddp_job()
    manifest["spec"]["startTimeout"] = "60s"

    system("patch", operator, "--type=json", f"--patch={json.dumps(patch)}")
    try:
        system("rollout", "status", operator, "--timeout=2m")
        assert_restarts_without_the_library(Job.apply(kubectl, manifest, DDP), "NoLibrary")
    finally:
        system("rollout", "undo", operator)
        system("rollout", "status", operator, "--timeout=2m")


def assert_restarts_without_the_library(job, reason):
    status = job.wait_for_status(phase="Running", interruptions=1)
    job.wait_for("it trains", lambda: "step 3" in job.log(0, attempt=2))

    assert (status.restarts, job.condition("Instrumented").reason) == (0, reason)
    job.wait_for_event(reason)


@pytest.mark.slow
def test_the_chart_can_make_it_the_default_which_a_job_may_refuse(cluster, kubectl):
    install_paceline(cluster, "--set=instrument=true")
    try:
        for instrument, init_containers in (None, 1), (False, 0):
            manifest = ddp_job()
            manifest["spec"]["instrument"] = instrument
            job = Job.apply(kubectl, manifest, DDP)
            job.wait_for_status(phase="Running")
            assert len(job.pods()[0]["spec"].get("initContainers", ())) == init_containers
            kubectl("delete", "trainingjob", job.name, "--cascade=foreground")
    finally:
        install_paceline(cluster, "--set=instrument=false")


@pytest.mark.slow
def test_an_attached_job_is_instrumented_by_the_patch_and_repaired(kubectl, fault, tmp_path):
    template = example_manifest()["spec"]["template"]
    meeting = "--nnodes=2", "--node-rank=$(NODE_RANK)", "--master-addr=llama-0.llama"
    template["spec"]["containers"][0]["command"][1:1] = meeting
    owner, labels = foreign_job("vcjob", template, pods=2)
    (file := tmp_path / "owner.json").write_text(json.dumps(owner))
    attach = "attach", "vcjob/ddp", "-f", file, "--instrument"
    watcher = yaml.safe_load(paceline(kubectl, *attach))
    watcher["spec"]["policy"] = "default"
    job = Job.apply(kubectl, watcher)

    patch = f"--patch={paceline(kubectl, *attach, '--patch')}"
    patched = json.loads(kubectl("patch", "--local", "-f", file, "--type=json", "-ojson", patch))
    pod = patched["spec"]["tasks"][0]["template"]["spec"]
    service = {"clusterIP": "None", "selector": {"app": "pipeline"}}
    kubectl.apply(
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "llama"}, "spec": service}
    )
    variables = pod["containers"][0]["env"]
    for rank, own in enumerate(labels):
        pod["containers"][0]["env"] = [*variables, {"name": "NODE_RANK", "value": str(rank)}]
        place = {"hostname": f"llama-{rank}", "subdomain": "llama"}
        kubectl.apply(bare_pod(f"llama-{rank}", pod | place, own | {"app": "pipeline"}))
    job.wait_for_status(health="Healthy")

    fault("delay", *(each["spec"]["nodeName"] for each in kubectl.items("pods")), "60ms")

    assert job.wait_for_status(health="Mitigated").remedy == "ReplanPipeline"
    assert "switching to a new plan" in kubectl("logs", "llama-1")
