"""What spec.instrument adds to a pod, and what the library's sitecustomize costs a process."""

import errno
import json
import os
import re
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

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

PATH = f"{Path(sys.executable).parent}:/usr/bin:/bin"
SHOW = ENTRY_POINT = ["cat", "/proc/self/status", "/proc/self/cmdline", "/proc/self/environ"]
CONTAINERS = {
    "a program": {"command": SHOW[:1], "args": SHOW[1:]},
    "sh": {"command": ["/bin/sh", "-c", f"exec {' '.join(SHOW)}"]},
    "bash": {"command": ["bash", "-c"], "args": [" ".join(SHOW)]},
    "its own PYTHONPATH": {"command": SHOW, "env": [{"name": "PYTHONPATH", "value": "/own"}]},
    "an entry point": {"env": [{"name": "PYTHONPATH", "value": ""}]},
}
IMAGES = {
    "bare": {},
    "PYTHONPATH": {"PYTHONPATH": "/a b::/c"},
    "empty PYTHONPATH": {"PYTHONPATH": ""},
    "odd names": {"data.root": "a", "MODEL-NAME": "b", "1st": "", "é x": "c=d\n'\"", "B": b"\xff"},
    "a shell's own": {
        "PWD": "/x",
        "OLDPWD": "/usr",
        "SHLVL": "3",
        "_": "y",
        "IFS": ":",
        "OPTIND": "7",
    },
    "bash's own": {"SHELLOPTS": "errexit:nounset", "BASH_FUNC_greet%%": "() {  echo hello\n}"},
    "Python's own": {
        "LC_CTYPE": "C",
        "PYTHONHOME": "/x",
        "PYTHONINSPECT": "1",
        "PYTHONVERBOSE": "1",
    },
}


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


@pytest.fixture
def start(tmp_path):
    """Runs a container as its runtime would. The library's volume is tmp_path/library."""

    def run(container, image_variables, instrument):
        job = job_with({"name": "trainer"} | container, instrument=instrument)
        text = json.dumps(pod_of(job)["containers"][0])
        rendered = json.loads(text.replace("/var/run/paceline/library", f"{tmp_path}/library"))
        stated = {each["name"]: each["value"] for each in rendered["env"] if "value" in each}
        command = [*rendered.get("command", ENTRY_POINT), *rendered.get("args", ())]
        assert not any("$(" in word or "$$" in word for word in command), "the kubelet edits those"
        with subprocess.Popen(
            command, env=image_variables | stated, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            output = process.stdout.read()
        return process.returncode, output.replace(b"Pid:\t%d\n" % process.pid, b"Pid:\tfirst\n")

    return run


def as_seen(outcome):
    """The exit status, the variables, and all else that `SHOW` has printed."""
    code, output = outcome
    before, _, rest = output.partition(b"Name:")
    status, _, rest = rest.partition(b"\ncat\0")
    words, _, variables = rest.partition(b"/proc/self/environ\0")
    kept = re.findall(rb"^(?:Pid|SigBlk|SigIgn|Umask):.*", status, re.MULTILINE)
    variables = dict(each.split(b"=", 1) for each in variables.split(b"\0") if each)
    assert b"Pid:\tfirst" in kept
    assert words
    return variables, (code, before, kept, words)


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize("image", IMAGES.values(), ids=IMAGES)
def test_a_container_starts_as_it_would_have_with_the_library_or_without(
    start, tmp_path, container, image
):
    (tmp_path / "bash_env").write_text("echo sourced; export PATH=/more:$PATH")
    image = image | {"PATH": PATH, "BASH_ENV": str(tmp_path / "bash_env")}
    bootstrap = tmp_path / "library" / BOOTSTRAP_FOLDER
    variables, rest = as_seen(start(container, image, instrument=False))
    with_library = variables | {
        b"PYTHONPATH": b":".join(filter(None, (bytes(bootstrap), variables.get(b"PYTHONPATH"))))
    }
    with_empty_volume = with_library if "env" in container else variables

    assert as_seen(start(container, image, instrument=True)) == (with_empty_volume, rest)
    bootstrap.mkdir(parents=True)
    assert as_seen(start(container, image, instrument=True)) == (with_library, rest)


def test_every_word_of_the_command_arrives(start):
    words = ["two words", "", "$HOME", "'; x", "-c", "a=b", "é"]
    for command in ["printf", "%s|"], ["bash", "-c", 'printf "%s|" "$@"', "-"]:
        outcome = start({"command": command, "args": words}, {"PATH": PATH}, instrument=True)
        assert outcome == (0, "|".join([*words, ""]).encode())


def test_a_python_that_is_not_on_the_path_launches_its_own_command(start):
    command = [sys.executable, "-c", "import os; print(os.environ['a-b'])"]

    assert start({"command": command}, {"PATH": "/absent", "a-b": "c"}, True) == (0, b"c\n")


def test_a_command_that_does_not_exist_fails_with_one_line(start):
    outcome = start({"command": ["absent"]}, {"PATH": PATH}, instrument=True)

    assert outcome == (1, b"absent: No such file or directory\n")


@pytest.mark.parametrize(
    "env",
    [
        [],
        [{"name": "PYTHONPATH", "value": "$(MAY_BE_EMPTY)"}],
        [{"name": "PYTHONPATH", "valueFrom": {"configMapKeyRef": {"name": "a", "key": "b"}}}],
    ],
)
def test_an_entry_point_with_an_unknown_pythonpath_is_left_alone_and_the_status_says_why(env):
    trainer = {"name": "trainer", "env": env}
    job = job_with(trainer, instrument=True)

    condition = Instrumentation().with_state(job, pod_of(job), NOW).condition("Instrumented")
    refused = attach("jobset", foreign_job("jobset", {"spec": {"containers": [trainer]}})[0])

    assert pod_of(job) == pod_of(job_with(trainer, instrument=False))
    assert (condition.status, condition.reason) == ("False", "NoCommand")
    assert refused.exit_code == 1
    assert "neither a command" in refused.stderr


def test_a_copy_that_is_cut_short_is_not_found_and_can_be_made_again(tmp_path, monkeypatch):
    copyfile = shutil.copyfile

    def until_the_disk_is_full(source, target, **options):
        if Path(source).name == "py.typed":
            raise OSError(errno.ENOSPC, "No space left on device")
        return copyfile(source, target, **options)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", until_the_disk_is_full)
        with pytest.raises(OSError, match="No space"):
            copy_library(tmp_path)
    assert not (tmp_path / BOOTSTRAP_FOLDER).exists()

    for _ in range(2):
        copy_library(tmp_path)
    assert (tmp_path / BOOTSTRAP_FOLDER / "sitecustomize.py").exists()


def test_the_init_container_runs_first_as_the_trainers_user_and_takes_no_gpu():
    limits = {"cpu": "8", "memory": "9Gi", "nvidia.com/gpu": 8}
    trainer = TRAINER | {"resources": {"limits": limits}, "securityContext": {"runAsUser": 7}}
    job = training_job(pod={"containers": [trainer], "initContainers": [{"name": "own"}]})

    ours, own = pod_of(job, by_default=True)["initContainers"]

    assert (own["name"], ours["image"]) == ("own", "registry/paceline:1")
    assert ours["resources"] == {"limits": {"cpu": "8", "memory": "9Gi"}}
    assert ours["securityContext"]["runAsUser"] == 7


def copier(**state):
    waiting = {"name": "trainer", "state": {"waiting": {"reason": "PodInitializing"}}}
    return {
        "initContainerStatuses": [{"name": "paceline-library", "state": state}],
        "containerStatuses": [waiting],
    }


def start_error(message):
    end = {"exitCode": 128, "reason": "StartError", "message": message}
    return {"containerStatuses": [{"name": "trainer", "state": {"terminated": end}}]}


def after_observing(status, phase, seconds=0):
    """A job whose one pod has had this status for so long, and has then been stopped if need be."""
    job = job_with({"name": "trainer", "command": ["torchrun"]}, instrument=True, nodes=1)
    stuck = pod(0, phase=phase, **status)
    stuck["spec"] |= pod_of(job)
    for now in NOW, NOW + timedelta(seconds=seconds):
        if not phases.is_stopping(job.status):
            job = job.replace(status=phases.observe(job, {}, [stuck], now))
    if phases.is_stopping(job.status):
        stuck["status"]["phase"] = "Failed"
        job = job.replace(status=phases.observe(job, {}, [stuck], now))
    return job


@pytest.mark.parametrize(
    ("status", "phase", "seconds", "reason"),
    [
        (start_error('exec: "python3": executable file not found'), "Failed", 0, "NoPython"),
        (copier(terminated={"exitCode": 137}), "Failed", 0, "NoLibrary"),
        (copier(waiting={"reason": "ImagePullBackOff"}), "Pending", 120, "NoLibrary"),
    ],
)
def test_a_pod_that_instrumenting_holds_up_restarts_for_free_without_the_library(
    status, phase, seconds, reason
):
    job = after_observing(status, phase, seconds)

    assert (job.status.attempt, job.status.restarts) == (2, 0)
    assert job.status.condition("Instrumented").reason == reason
    assert pod_of(job)["containers"][0]["command"] == ["torchrun"]
    assert "initContainers" not in pod_of(job)


@pytest.mark.parametrize(
    ("status", "phase", "seconds"),
    [
        (start_error("error mounting /data"), "Failed", 0),
        (copier(waiting={"reason": "ImagePullBackOff"}), "Pending", 60),
        (copier(waiting={"reason": "PodInitializing"}), "Pending", 200),
    ],
)
def test_a_slow_pull_or_the_jobs_own_error_keeps_the_library(status, phase, seconds):
    assert "initContainers" in pod_of(after_observing(status, phase, seconds))


def attach(kind, owner):
    arguments = ["attach", f"{kind}/ddp", "-f-", "--instrument", "--patch"]
    return CliRunner().invoke(app, arguments, input=yaml.safe_dump(owner))


@pytest.mark.parametrize("kind", ["pytorchjob", "jobset", "vcjob"])
def test_the_patch_for_an_owner_wraps_its_command_once(kind):
    owner, _ = foreign_job(kind, {"spec": {"containers": [TRAINER]}})
    owner = yaml.load(yaml.dump(owner, Dumper=WithoutAliases), yaml.SafeLoader)

    patched = jsonpatch.apply_patch(owner, yaml.safe_load(attach(kind, owner).stdout))

    assert f"{BOOTSTRAP_FOLDER}', '/bin/sh', '-c', 'torchrun train.py']" in str(patched)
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
