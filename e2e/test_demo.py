"""The demo runs and tells its story. How fast it is, is for its own figures to show."""

import json
import os
import subprocess
import sys

import pytest

from harness import LAB_COMMAND, skip_without_privilege
from paceline_lab.host import run


def checked_demo(command, folder, **environment):
    """What it printed."""
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"COLUMNS": "100"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout

    summary = json.loads((folder / "summary.json").read_text())
    assert summary.pop("pod_restarts") == 0
    assert min(summary.values()) > 0
    for words in (
        "is paced",
        "link between stage 2",
        "All ranks switched",
        "It helps",
        "Withdrawn",
        "won back",
    ):
        assert words in done.stdout
    return done.stdout


@pytest.mark.slow
def test_the_demo_runs_on_a_cluster(tmp_path):
    skip_without_privilege()

    output = checked_demo([LAB_COMMAND, "demo", "--summary=summary.json"], tmp_path)

    assert "real Kubernetes cluster" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "cause"),
    [
        ("paths", "Trouble on path spine-"),
        ("reduction", "the ring is held to"),
        ("multipath", "some of the fabric's paths"),
        ("gpu", "Compute fault on pod rebalance-"),
        ("torchtitan", "link between stage 0"),
    ],
)
def test_the_other_demos_run_on_a_cluster(tmp_path, scenario, cause):
    skip_without_privilege()
    summary = tmp_path / "summary.json"

    flags = f"--scenario={scenario}", f"--summary={summary}"
    output = " ".join(run(LAB_COMMAND, "demo", *flags).split())

    figures = json.loads(summary.read_text())
    assert figures["pod_restarts"] == 0
    for words in "is paced", cause, "It helps", "Withdrawn", "won back":
        assert words in output


def test_without_root_the_demo_says_why_and_runs_locally(tmp_path):
    as_nobody = [] if os.geteuid() else ["unshare", "--user"]
    (temporary := tmp_path / "temporary").mkdir()
    command = [*as_nobody, LAB_COMMAND, "demo", "--summary=summary.json"]

    output = checked_demo(command, tmp_path, TMPDIR=str(temporary))

    assert "a cluster needs root" in output
    assert list(temporary.iterdir()) == []


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed_outside_the_checkout(tmp_path, pytestconfig, source):
    skip_without_privilege()
    checkout, programs = pytestconfig.rootpath, tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", programs.parent)
    origin = f"git+file://localhost{checkout}"
    if source == "wheel":
        run(programs / "pip", "wheel", "--no-deps", f"--wheel-dir={tmp_path}", checkout)
        origin = next(tmp_path.glob("*.whl")).as_uri()
    pins = f"--constraint={checkout / 'constraints.txt'}"
    run(programs / "pip", "install", pins, f"paceline[lab] @ {origin}")

    output = checked_demo([programs / "paceline-lab", "demo", "--summary=summary.json"], tmp_path)

    assert "real Kubernetes cluster" in output


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_make_demo_sets_itself_up_in_a_clean_clone_with_an_empty_cache(tmp_path, pytestconfig):
    skip_without_privilege()
    clone = tmp_path / "clone"
    run("git", "clone", pytestconfig.rootpath, clone)
    command = ["make", "demo", "DEMO_FLAGS=--summary=summary.json"]

    output = checked_demo(command, clone, XDG_CACHE_HOME=str(tmp_path / "cache"))

    assert "Setting up .venv" in output
    assert output.partition("Paceline: ")[0].count("\n") < 6
    assert "from conda-forge" in output
