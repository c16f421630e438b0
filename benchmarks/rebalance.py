"""One rank of four computes slowly: the job under `paceline run`, and the stock job beside it."""

import argparse
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

import rebalance_rank
from paceline_lab.frameworks import framework_packages
from paceline_lab.host import run
from rebalance_rank import FAULT_FROM
from results import publish

RANKS = 4
CASES = {
    "ddp": ("ddp", 2.0),
    "trainer": ("trainer", 2.0),
    "fsdp": ("fsdp", 2.0),
    "hsdp": ("hsdp", 2.0),
    "ddp_30_percent": ("ddp", 1.3),
}
FIRST, HEALTHY, SLOW = slice(4, 24), slice(28, FAULT_FROM - 1), slice(-7, None)
"""Every wait of the first steps is timed, until the job's pace is known."""


@dataclass(frozen=True)
class Measured:
    step_ms: torch.Tensor
    """As the script itself timed them, from its second step."""
    gradients: torch.Tensor
    """By step, with all ranks' side by side."""
    losses: torch.Tensor
    samples_run: torch.Tensor
    """By step and rank."""

    def ms(self, steps: slice) -> float:
        return float(self.step_ms[steps].median())


def measure(job: str, slowness: float, stock: bool) -> Measured:
    paceline = [] if stock else [str(Path(sys.executable).with_name("paceline")), "run", "--"]
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if job == "trainer":
        path = str(framework_packages("trainer")), os.environ.get("PYTHONPATH")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    with tempfile.TemporaryDirectory() as folder:
        script = rebalance_rank.__file__, job, str(slowness), folder, *["--stock"] * stock
        ranks = f"--nproc-per-node={RANKS}"
        run(*paceline, sys.executable, *launch, ranks, *script, env=environment)
        saved = (torch.load(Path(folder, f"{rank}.pt")) for rank in range(RANKS))
        ends, gradients, losses, samples = zip(*saved, strict=True)
    return Measured(
        torch.tensor(ends[0], dtype=torch.float64).diff() * 1000,
        torch.cat(list(map(torch.stack, gradients)), dim=1),
        torch.tensor(losses),
        torch.tensor(samples).T,
    )


def figures(job: str, slowness: float) -> dict[str, float]:
    stock, ours = measure(job, slowness, stock=True), measure(job, slowness, stock=False)
    healthy, degraded, repaired = stock.ms(HEALTHY), stock.ms(SLOW), ours.ms(SLOW)
    levelled = RANKS / (RANKS - 1 + 1 / slowness)
    errors = (ours.gradients - stock.gradients).abs().amax(1) / stock.gradients.abs().amax(1)
    moved = (ours.samples_run != stock.samples_run).any(1)
    return {
        "healthy_ms": healthy,
        "degraded_ms": degraded,
        "repaired_ms": repaired,
        "recovered": (degraded - repaired) / (degraded - healthy),
        "bound": (slowness - levelled) / (slowness - 1),
        "steps_to_repair": int((~moved).cumprod(0).sum()) - FAULT_FROM,
        "max_gradient_error": float(errors.max()),
        "max_loss_difference": float((ours.losses - stock.losses).abs().max()),
        "healthy_overhead": ours.ms(HEALTHY) / healthy - 1,
        "first_steps_overhead": ours.ms(FIRST) / stock.ms(FIRST) - 1,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    results = {name: figures(*CASES[name]) for name in parser.parse_args().cases}
    names = list(next(iter(results.values())))
    worst = "max_gradient_error", "healthy_overhead"
    publish(
        "rebalance",
        {f"{name}_{case}": value for case, own in results.items() for name, value in own.items()}
        | {name: max(own[name] for own in results.values()) for name in worst},
        "One rank of four is twice as slow, or 30% slower; compute is paced",
        [
            ("Figure", *results),
            *((n, *(f"{own[n]:.3g}" for own in results.values())) for n in names),
        ],
    )


if __name__ == "__main__":
    main()
