"""Runs the commands that the manual shows with their output. There, `...` stands for any text."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/getting-started.md", "docs/tuning.md", "docs/analyze.md", "docs/plan.md"],
)
def test_the_commands_print_what_the_page_shows(page, tmp_path):
    for folder in "examples", "tests":
        (tmp_path / folder).symlink_to(ROOT / folder)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "COLUMNS": "100", "GLOO_SOCKET_IFNAME": "lo"}
    blocks = re.findall(r"```console\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    examples = [each for block in blocks for each in re.split(r"^\$ ", block, flags=re.M)[1:]]
    assert examples

    for command, _, shown in (example.partition("\n") for example in examples):
        done = subprocess.run(
            f"{command} 2>&1",
            shell=True,
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout
        rest = " ".join(done.stdout.split())
        for words in filter(None, (" ".join(part.split()) for part in shown.split("..."))):
            assert words in rest, done.stdout
            rest = rest.partition(words)[2]
