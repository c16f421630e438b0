import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from paceline.recording import entries, format_v1

PROGRAMS = Path(sys.executable).parent


class Run(NamedTuple):
    output: str
    steps_done: dict
    """By rank."""
    pipeline_steps: list
    replay: dict
    waited_in: set
    """The kinds of operation."""

    @property
    def weights(self):
        return sorted(re.findall(r"rank \d+ has [1-9]\d* weights \w+", self.output))

    @property
    def losses(self):
        """torchtitan's, in training and in validation, from every rank."""
        return sorted(re.findall(r"(?:step|validation) \d+  loss \S+", self.output))


@pytest.fixture
def torchrun(tmp_path):
    """Runs a job as a user would, under `paceline run` unless it is told not to."""

    def run(*arguments, ranks=4, watched=True, python=sys.executable, **variables):
        recording = tmp_path / "recording.gz"
        launch = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        prefix = [PROGRAMS / "paceline", "run", f"--record={recording}", "--"] * watched
        quiet = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        done = subprocess.run(
            [*prefix, *launch, f"--nproc-per-node={ranks}", *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | quiet | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-6000:]
        assert "Paceline is off" not in done.stdout
        if not watched:
            return Run(done.stdout, {}, [], {}, set())

        with gzip.open(recording) as file:
            recorded = list(entries.read(file))
        reports = (entry.report for entry in recorded if isinstance(entry, format_v1.Reported))
        heartbeats = [heartbeat for report in reports for heartbeat in report.pulses]
        steps_done = {heartbeat.rank: heartbeat.steps_done for heartbeat in heartbeats}
        waited_in = {wait.operation for each in heartbeats for wait in each.waits or ()}
        steps = [entries.from_stepped(e).step for e in recorded if isinstance(e, format_v1.Stepped)]
        steps = [step for step in steps if step.pipeline or step.cannot_replan]
        replay = subprocess.check_output([PROGRAMS / "paceline", "replay", recording, "--json"])
        return Run(done.stdout, steps_done, steps, json.loads(replay), waited_in)

    return run
