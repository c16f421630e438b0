"""What spec.instrument adds to a pod, and what the library's sitecustomize costs a process."""

import os
import subprocess
import sys

import jsonpatch
import pytest
import yaml
from typer.testing import CliRunner

from builders import NOW, pod, training_job
from manifests import foreign_job
from paceline.cli import app
from paceline.library import copy_library
from paceline.wire.channels import BOOTSTRAP_FOLDER
from paceline.workload import phases, render
from paceline.workload.instrumentation import Instrumentation

TRAINER = {"name": "trainer", "command": ["/bin/sh", "-c", "torchrun train.py"], "args": ["x"]}


def pod_of(job, by_default=False):
    library = Instrumentation("registry/paceline:1", by_default)
    return render.indexed_job(job, library)["spec"]["template"]["spec"]


def job_with(trainer=TRAINER, **spec):
    return training_job(pod={"containers": [trainer]}, **spec)


@pytest.mark.parametrize(
    ("asked", "by_default", "injected"),
    [(None, False, False), (None, True, True), (False, True, False), (True, False, True)],
)
def test_the_job_decides_and_otherwise_the_chart(asked, by_default, injected):
    assert ("initContainers" in pod_of(job_with(instrument=asked), by_default)) == injected


@pytest.mark.parametrize(("own", "after"), [({}, ""), ({"PYTHONPATH": "/a b:/c"}, ":/a b:/c")])
def test_the_wrapper_keeps_the_images_pythonpath_and_every_word_of_the_command(own, after):
    words = ["/bin/sh", "-c", 'printf "%s|" "$PYTHONPATH" "$@"', "-", "two words", "$HOME", "'; x"]
    rendered = pod_of(job_with({"name": "trainer", "command": words}, instrument=True))

    output = subprocess.check_output(rendered["containers"][0]["command"], env=own, text=True)

    assert output == f"/var/run/paceline/library/{BOOTSTRAP_FOLDER}{after}|two words|$HOME|'; x|"


def test_the_init_container_runs_first_as_the_trainers_user_and_takes_no_gpu():
    limits = {"cpu": "8", "memory": "9Gi", "nvidia.com/gpu": 8}
    trainer = TRAINER | {"resources": {"limits": limits}, "securityContext": {"runAsUser": 7}}
    job = training_job(pod={"containers": [trainer], "initContainers": [{"name": "own"}]})

    ours, own = pod_of(job, by_default=True)["initContainers"]

    assert (own["name"], ours["image"]) == ("own", "registry/paceline:1")
    assert ours["resources"] == {"limits": {"cpu": "8", "memory": "9Gi"}}
    assert ours["securityContext"]["runAsUser"] == 7


def test_a_pod_with_no_shell_restarts_for_free_without_the_library():
    job = job_with(instrument=True, nodes=1)
    failed = pod(0, 128)
    failed["spec"] |= pod_of(job)
    end = failed["status"]["containerStatuses"][0]["state"]["terminated"]
    end |= {"reason": "StartError", "message": 'exec: "/bin/sh": no such file or directory'}

    for _ in range(2):
        job = job.replace(status=phases.observe(job, {}, [failed], NOW))

    assert (job.status.attempt, job.status.restarts) == (2, 0)
    assert pod_of(job)["containers"][0]["command"] == TRAINER["command"]


def attach(kind, owner):
    arguments = ["attach", f"{kind}/ddp", "-f-", "--instrument", "--patch"]
    return CliRunner().invoke(app, arguments, input=yaml.safe_dump(owner))


@pytest.mark.parametrize("kind", ["pytorchjob", "jobset", "vcjob"])
def test_the_patch_for_an_owner_wraps_its_command_once(kind):
    owner, _ = foreign_job(kind, {"spec": {"containers": [TRAINER]}})
    owner = yaml.load(yaml.dump(owner, Dumper=WithoutAliases), yaml.SafeLoader)

    patched = jsonpatch.apply_patch(owner, yaml.safe_load(attach(kind, owner).stdout))

    assert "'paceline', '/bin/sh', '-c', 'torchrun train.py']" in str(patched)
    assert "paceline.library" in str(patched)
    assert yaml.safe_load(attach(kind, patched).stdout) == []


class WithoutAliases(yaml.SafeDumper):
    def ignore_aliases(self, _):
        return True


def test_a_trainjob_is_told_why_it_cannot_be_patched():
    result = attach("trainjob", foreign_job("trainjob", {"spec": {"containers": [TRAINER]}})[0])

    assert result.exit_code == 1
    assert "cannot add the init container" in result.stderr


@pytest.fixture
def python(tmp_path):
    copy_library(tmp_path / "library")

    def run(code, *own_path):
        path = ":".join(map(str, [tmp_path / "library" / BOOTSTRAP_FOLDER, *own_path]))
        command = [sys.executable, "-c", code]
        return subprocess.run(
            command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
        )

    return run


def test_a_process_that_does_not_train_imports_nothing_more(python):
    code = "import sys; print(*sorted(set(sys.modules) - {'sitecustomize'}))"

    assert python(code).stdout == subprocess.check_output([sys.executable, "-c", code], text=True)


def test_the_images_own_sitecustomize_is_the_one_that_the_job_sees(python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('ran'); OWN = 7")

    done = python("import sitecustomize; print(sitecustomize.OWN)", tmp_path)

    assert (done.stdout, done.stderr) == ("ran\n7\n", "")


def test_an_error_in_the_images_own_sitecustomize_is_told_as_python_tells_it(python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import absent")

    done = python("print('on')", tmp_path)

    assert done.stdout == "on\n"
    assert "No module named 'absent'" in done.stderr
