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


def add_torchtitan(spec: Manifest) -> None:
    """To a TrainingJob on the lab, whose image has only torch."""
    (variable,) = (
        v for v in spec["template"]["spec"]["containers"][0]["env"] if v["name"] == "PYTHONPATH"
    )
    variable["value"] += f":{framework_packages('torchtitan')}"
