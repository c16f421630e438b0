"""Installs training frameworks for the tests and the demo, each apart from the others."""

import shutil
import sys
from pathlib import Path

from paceline.api.base import Manifest
from paceline_lab.host import LabError, run
from paceline_lab.paths import FRAMEWORK_TESTS


def framework_packages(name: str) -> Path:
    """A folder for PYTHONPATH. It lies in this Python environment, which the lab's pods can see."""
    requirements = FRAMEWORK_TESTS / f"requirements/{name}.txt"
    if not requirements.exists():
        raise LabError(f"running {name} on a CPU takes the shims in a checkout's tests/frameworks.")
    folder = Path(sys.prefix, "frameworks", name)
    installed = folder / "requirements.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        shutil.rmtree(folder, ignore_errors=True)
        pip = sys.executable, "-m", "pip", "install", "--no-deps"
        run(*pip, f"--target={folder}", f"--requirement={requirements}")
        shutil.copy(requirements, installed)
    return folder


def add_framework(name: str, spec: Manifest) -> None:
    """Gives a TrainingJob on the lab a framework's packages, and its shims for a CPU.

    The lab's image has only torch. The shims must be among the job's files in /app.
    """
    variables = {"ON_CPU": name, "PYTHONPATH": f"/app:{framework_packages(name)}"}
    trainer = spec["template"]["spec"]["containers"][0]
    trainer["env"] += [{"name": key, "value": value} for key, value in variables.items()]
