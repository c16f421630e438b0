"""Running programs on this machine, and waiting for their effects."""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
Argument = str | Path


class LabError(Exception):
    """Something that the user can put right. The message says what."""


def run(*command: Argument, stdin: str = "", env: Mapping[str, str] | None = None) -> str:
    done = subprocess.run(command, input=stdin, env=env, capture_output=True, text=True)
    if done.returncode:
        words = " ".join([Path(command[0]).name, *map(str, command[1:])])
        raise LabError(f"`{words}` failed: {done.stderr.strip() or done.stdout.strip()}")
    return done.stdout


def succeeds(action: Callable[[], object]) -> bool:
    try:
        action()
    except LabError:
        return False
    return True


def wait_until(
    what: str, condition: Callable[[], T | None], timeout_s: float = 120, period_s: float = 0.25
) -> T:
    """The condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise LabError(f"gave up after {timeout_s:.0f} s of waiting until {what}")
        time.sleep(period_s)
    return value


def peak_mib(pid: int) -> float:
    """The most memory that a process has held."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def python_module(name: str) -> list[Argument]:
    """The command that runs a module, with nothing imported from the working folder."""
    return [sys.executable, "-P", "-m", name]


def require_programs(package_of: Mapping[str, str]) -> None:
    if missing := {name: package for name, package in package_of.items() if not shutil.which(name)}:
        raise LabError(
            f"the lab needs {', '.join(missing)}. On Debian or Ubuntu: "
            f"apt-get install {' '.join(dict.fromkeys(missing.values()))}"
        )


def require_modules(*names: str) -> None:
    if missing := [name for name in names if not find_spec(name)]:
        raise LabError(
            f"the lab needs {', '.join(missing)}. Install Paceline with its `lab` extra; "
            "in a checkout: pip install '.[lab]'"
        )
