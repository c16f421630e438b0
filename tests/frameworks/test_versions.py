"""The oldest Python and torch that the library watches, and each torch that it re-plans on."""

import asyncio
import os
import subprocess
import sys
import zipfile

import pytest

from paceline.library import copy_library
from paceline_lab.host import run
from paceline_lab.paths import EXAMPLE, cache_folder

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ROOT = EXAMPLE.parents[1]


def python_with(python, torch):
    """conda-forge has CPU builds of every torch, where PyPI's bring gigabytes of CUDA."""
    import rattler

    async def create():
        wanted = [f"python {python}.*", f"pytorch {torch}.* cpu_*", "numpy", "pip"]
        records = await rattler.solve(
            ["conda-forge"], wanted, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, show_progress=False)

    prefix = cache_folder() / f"python-{python}-torch-{torch}"
    if not (prefix / "complete").exists():
        asyncio.run(create())
        (prefix / "complete").touch()
    return prefix / "bin/python"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(
        sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, ROOT / "agents/torch-wheel"
    )
    return next(folder.glob("paceline_torch-*.whl"))


def test_the_wheel_holds_what_is_injected(wheel, tmp_path):
    copy_library(tmp_path)
    injected = {str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*") if file.is_file()}

    assert {name for name in zipfile.ZipFile(wheel).namelist() if "-info/" not in name} == injected


def test_the_oldest_python_and_torch_import_all_of_the_wheel(wheel, tmp_path):
    python = python_with("3.10", "2.4")
    run(python, "-m", "pip", "install", "--no-deps", f"--target={tmp_path}", wheel)

    script = "from paceline_torch import AdaptiveSchedule, adapt_reduction, observe"
    done = subprocess.run([python, "-c", script], cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr


def test_the_oldest_python_and_torch_are_watched(torchrun):
    script = EXAMPLE.with_name("ddp") / "train_ddp.py"

    run = torchrun(script, "--steps=5", ranks=2, python=python_with("3.10", "2.4"))

    assert run.steps_done == {0: 5, 1: 5}
    assert "gradient all_reduce" in run.waited_in


def test_on_too_old_a_torch_a_pipeline_trains_and_is_declined_with_the_reason(torchrun):
    python = python_with("3.10", "2.8")

    run = torchrun(EXAMPLE / "train.py", "--steps=3", "--operation-ms=0", ranks=2, python=python)

    assert run.steps_done == {0: 3, 1: 3}
    assert (
        "Schedule1F1B cannot be re-planned: this torch lacks"
        in run.pipeline_steps[-1].cannot_replan
    )


@pytest.mark.parametrize(("python", "torch"), [("3.10", "2.4"), ("3.10", "2.8"), ("3.13", "2.14")])
def test_every_form_of_operation_is_rerouted_on(python, torch):
    python = python_with(python, torch)
    run(python, "-m", "pip", "install", "hypothesis", "pytest", "pytest-timeout")

    done = subprocess.run(
        [python, "-m", "pytest", "-q", "-m", "not gpu", ROOT / "tests/training/test_operations.py"],
        env=os.environ | {"PYTHONPATH": f"{ROOT}/operator:{ROOT}/agents:{ROOT}/e2e"},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout[-6000:]


@pytest.mark.parametrize(("python", "torch"), [("3.11", "2.12"), ("3.13", "2.14")])
def test_it_re_plans_on(python, torch):
    """The project's own environment has 2.13."""
    python = python_with(python, torch)
    tools = "hypothesis", "pytest", "pytest-timeout"
    run(python, "-m", "pip", "install", "-c", ROOT / "constraints.txt", "-e", ROOT, *tools)

    files = (ROOT / f"tests/training/test_{name}.py" for name in ("adoption", "gradients"))
    done = subprocess.run([python, "-m", "pytest", "-q", *files], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout[-6000:]
