"""The distributed tests in torch's wheel end under `paceline run` as they do without it."""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.timeout(3600)]

SUITE = Path(__file__).with_name("torch_suite.py")
PACELINE = sys.executable, "-c", "from paceline.cli import app; app()"
RANKS = 3
READS_THE_ORDER = "test_ddp_profiling_torch_profiler"
"""On NCCL it asserts that a profile shows the ranks at an even stride, as no permuted ring has."""


@pytest.fixture(params=["gloo", "nccl"])
def run_suite(request, gpus, emulated, tmp_path):
    """Gives each test's outcome. On gloo no GPU is in sight, and on NCCL each rank has one."""
    pytest.importorskip("expecttest")
    backend = request.param
    environment = dict(os.environ)
    if backend == "gloo":
        for name in "LD_PRELOAD", "EMULATED_GPU_PYTHON":
            environment.pop(name, None)
        environment["CUDA_VISIBLE_DEVICES"] = ""
    elif emulated:
        environment["EMULATED_GPUS"] = str(RANKS)
    elif gpus < RANKS:
        pytest.skip(f"it needs {RANKS} GPUs")

    def run(*launcher, options=()):
        outcomes = tmp_path / ("watched.json" if launcher else "stock.json")
        command = [*launcher, sys.executable, SUITE, backend, outcomes, *options]
        subprocess.run(command, env=environment, cwd=tmp_path, check=True)
        return json.loads(outcomes.read_text())

    return run


@pytest.mark.parametrize("options", [(), ("--permuted",)], ids=["watched", "permuted"])
def test_each_ends_as_it_does_in_stock(run_suite, options):
    stock = run_suite()
    watched = run_suite(*PACELINE, "run", "--", options=options)

    changed = {name: ours for name, ours in watched.items() if ours["end"] != stock[name]["end"]}
    if options and READS_THE_ORDER in changed:
        assert "Global rank stride" in changed.pop(READS_THE_ORDER)["output"]
    assert changed == {}
    assert watched.keys() == stock.keys()
    assert [name for name, ours in watched.items() if not ours["watched"]] == []
    ends = collections.Counter(outcome["end"] for outcome in stock.values())
    assert ends["passed"] > 10 * (ends["failed"] + ends["hung"]), "the harness is broken"
