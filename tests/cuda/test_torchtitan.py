"""Unmodified torchtitan, with tensor parallelism, FSDP and torch.compile, under `paceline run`."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from paceline_lab.frameworks import framework_packages
from paceline_lab.host import wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.timeout(900)]

HERE = Path(__file__).parent
TOKENIZER = HERE.parent / "frameworks/on_cpu"
PACELINE = sys.executable, "-c", "from paceline.cli import app; app()"
RANKS = 4
FAULTY_RANK = 2

QUICK_TO_REPORT_HANGS = """
apiVersion: paceline.dev/v1alpha1
kind: StragglerPolicy
metadata: {name: default}
spec: {hangTimeout: 20s}
"""


@pytest.fixture
def torchtitan(gpus, emulated, tmp_path):
    if gpus < RANKS and not emulated:
        pytest.skip(f"it needs {RANKS} GPUs")
    return Torchtitan(tmp_path)


class Torchtitan:
    def __init__(self, folder):
        self._folder = folder
        self._log = folder / "output.txt"
        self._recording = folder / "recording.gz"
        self.policy = None
        self._environment = os.environ | {
            "EMULATED_GPUS": str(RANKS),
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": f"{framework_packages('torchtitan')}:{os.environ.get('PYTHONPATH', '')}",
        }

    def give_a_gpu_a_fault(self, from_step, seconds_a_step):
        self._environment.update(
            FAULTY_RANK=str(FAULTY_RANK), FAULT_STEP=str(from_step), FAULT_S=str(seconds_a_step)
        )

    @contextlib.contextmanager
    def running(self, steps, watched=True):
        command = [
            *(self._watcher() if watched else ()),
            *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"),
            *("--standalone", "--local-addr=127.0.0.1", HERE / "torchtitan_job.py"),
            f"--job.config_file={HERE / 'torchtitan.toml'}",
            f"--model.hf_assets_path={TOKENIZER}",
            f"--training.steps={steps}",
        ]
        with self._log.open("w") as log:
            job = subprocess.Popen(
                command, cwd=self._folder, env=self._environment, stdout=log, stderr=log
            )
        try:
            yield job
        finally:
            job.terminate()
            job.wait()
        assert "Paceline is off" not in self.output()

    def train(self, steps, watched=True):
        """Each step's loss, as text."""
        with self.running(steps, watched) as job:
            assert job.wait() == 0, self.output()[-6000:]
        return re.findall(r"step \d+ has loss (\d+\.\d+)", self.output())

    def output(self):
        return self._log.read_text(errors="replace")

    def findings(self):
        """The kind and the ranks of each that the last run had."""
        replay = subprocess.check_output([*PACELINE, "replay", self._recording, "--json"])
        return [(each["kind"], each["ranks"]) for each in json.loads(replay)["findings"]]

    def _watcher(self):
        options = [f"--record={self._recording}"]
        if self.policy:
            (self._folder / "policy.yaml").write_text(self.policy)
            options.append("--policy=policy.yaml")
        return [*PACELINE, "run", *options, "--"]


def test_it_has_the_stock_jobs_losses_and_each_step_is_counted_once(torchtitan):
    stock = torchtitan.train(steps=10, watched=False)
    watched = torchtitan.train(steps=10)

    assert len(set(stock)) == 10
    assert watched == stock
    assert "Optimizer steps seen: 10." in torchtitan.output()


def test_the_rank_whose_gpu_is_slow_is_named_and_no_other(torchtitan):
    torchtitan.give_a_gpu_a_fault(from_step=25, seconds_a_step=2)

    torchtitan.train(steps=37)

    assert torchtitan.findings() == [("Compute", [FAULTY_RANK])]


def test_the_rank_whose_gpu_hangs_is_named_and_no_other(torchtitan):
    torchtitan.give_a_gpu_a_fault(from_step=10, seconds_a_step=3600)
    torchtitan.policy = QUICK_TO_REPORT_HANGS

    with torchtitan.running(steps=20) as job:

        def has_ended_or_is_reported():
            return job.poll() is not None or re.search(r"paceline: .*hang", torchtitan.output())

        wait_until("the hang is reported", has_ended_or_is_reported, timeout_s=600)

    assert torchtitan.findings() == [("Hang", [FAULTY_RANK])], torchtitan.output()[-6000:]
