"""torchtitan, unmodified, as a TrainingJob on the lab: with Paceline, and without."""

import argparse
import re
from dataclasses import dataclass, replace
from statistics import median

from rich.console import Console

from paceline.api.base import Manifest
from paceline.pipeline import Problem, interleaved_one_f_one_b, makespan, one_f_one_b, plan
from paceline_lab.demo.on_cluster import cluster_testbed
from paceline_lab.demo.run import DELAY_MS, Run
from paceline_lab.demo.scenario import Audience
from paceline_lab.demo.script import TORCHTITAN
from paceline_lab.demo.view import View
from results import publish

MICROBATCHES, FORWARD_MS = 16, 20.0
HEALTHY, FAULT, LAST_STEP = range(4, 30), range(30, 46), 54


@dataclass(frozen=True)
class Case:
    flags: tuple[str, ...]
    stage_ranks: tuple[int, ...]
    slow_pods: tuple[int, int]
    slow_link: int
    cap: int
    """Twice what the stock order holds."""


CASES = {
    "interleaved": Case((), (0, 1, 0, 1), (1, 3), 0, 10),
    "1f1b": Case(
        (
            "--parallelism.pipeline_parallel_schedule=1F1B",
            "--parallelism.pipeline_parallel_degree=4",
        ),
        (0, 1, 2, 3),
        (2, 3),
        2,
        8,
    ),
}


@dataclass(frozen=True)
class Measured:
    run: Run
    activations: int

    def ms(self, steps: range) -> float:
        return median(step.ms for step in self.run.steps if step.number in steps)


def measure(case: Case, instrument: bool) -> Measured:
    def edit(spec: Manifest) -> None:
        spec.update(instrument=instrument, maxActivations=case.cap)

    view = View(Console(), TORCHTITAN)
    with cluster_testbed(view, case.flags, edit) as testbed:
        run = Run(testbed.hosts, TORCHTITAN)
        audience = Audience(testbed, view, run)
        for step, ms in (FAULT.start, DELAY_MS), (FAULT.stop, 0), (LAST_STEP, 0):
            while run.current_step < step:
                audience.watch_steps(1)
            testbed.delay_link(case.slow_pods, ms)
        held = re.findall(r"^activations (\d+)$", testbed.all_logs(), re.MULTILINE)
    return Measured(run, max(map(int, held)))


def modelled(case: Case) -> dict[str, float]:
    shape = Problem.even(MICROBATCHES, [case.cap] * (max(case.stage_ranks) + 1), case.stage_ranks)
    times = {"forward_ms": FORWARD_MS, "backward_ms": 2 * FORWARD_MS, "weight_ms": 0.0}
    healthy = replace(shape, **{name: (ms,) * shape.stages for name, ms in times.items()})  # type: ignore[arg-type]
    slow, stock = healthy.with_link(case.slow_link, DELAY_MS), interleaved_one_f_one_b(healthy)
    stock = stock or one_f_one_b(healthy)
    steps = makespan(healthy, stock), makespan(slow, stock), makespan(slow, plan(slow))
    return _steps("model_", *steps)


def figures(case: Case) -> dict[str, float]:
    plain, ours = measure(case, instrument=False), measure(case, instrument=True)
    switch = ours.run.switches[0]
    losses = zip(plain.run.steps[:LAST_STEP], ours.run.steps[:LAST_STEP], strict=True)
    degraded_ms = plain.ms(range(FAULT.start + 1, FAULT.stop))
    return {
        **_steps("", plain.ms(HEALTHY), degraded_ms, ours.ms(range(switch + 1, FAULT.stop))),
        **modelled(case),
        "predicted_ms": ours.run.job.remediations[0].spec.proposal.predicted_step_ms or 0,
        "stock_activations": plain.activations,
        "activations": ours.activations,
        "steps_to_repair": switch - FAULT.start,
        "restarts": ours.run.job.restarts,
        "max_loss_difference": max(abs(a.loss - b.loss) for a, b in losses),
        "healthy_overhead": ours.ms(HEALTHY) / plain.ms(HEALTHY) - 1,
    }


def _steps(prefix: str, healthy: float, degraded: float, repaired: float) -> dict[str, float]:
    return {
        f"{prefix}healthy_ms": healthy,
        f"{prefix}degraded_ms": degraded,
        f"{prefix}repaired_ms": repaired,
        f"{prefix}lost_time_recovered": (degraded - repaired) / (degraded - healthy),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    results = {name: figures(CASES[name]) for name in parser.parse_args().cases}
    names = list(next(iter(results.values())))
    publish(
        "frameworks",
        {f"{case}.{name}": value for case, own in results.items() for name, value in own.items()},
        f"torchtitan with {DELAY_MS} ms each way on one link; passes are paced",
        [
            ("Figure", *results),
            *((n, *(f"{own[n]:.4g}" for own in results.values())) for n in names),
        ],
    )


if __name__ == "__main__":
    main()
