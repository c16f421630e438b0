"""How near the planner comes to the best known plans, and how long it takes."""

import json
import random
import time
from pathlib import Path
from statistics import mean
from typing import Any

from paceline.analysis.plans.case import to_problem
from paceline.pipeline import (
    Gaps,
    Problem,
    adaptra,
    interleaved_one_f_one_b,
    lower_bound,
    makespan,
    plan,
    validate,
)
from results import publish

CASE_FILES = "pipeline-cases", "pipeline-cases-tight"
INTERLEAVED_CASES = "pipeline-cases-interleaved"
_TIMED_SHAPES = {(8, 32): 8, (32, 256): 3}


def read_cases(name: str) -> list[dict[str, Any]]:
    return list(json.loads((Path(__file__).parent / f"data/{name}.json").read_text()))


def quality(name: str) -> dict[str, float]:
    gaps, adaptra_gaps, to_bound, worse = [], [], [], 0
    for case in read_cases(name):
        problem, known = to_problem(case), case["reference_ms"]
        validate(problem, order := plan(problem))
        step_ms = makespan(problem, order)
        worse += step_ms > known["adaptra"]
        gaps.append(step_ms / known["best_known"] - 1)
        adaptra_gaps.append(known["adaptra"] / known["best_known"] - 1)
        to_bound.append(step_ms / lower_bound(problem) - 1)
    return {
        "cases": len(gaps),
        "mean_gap": mean(gaps),
        "worst_gap": max(gaps),
        "better_than_known": sum(gap < 0 for gap in gaps),
        "worse_than_adaptra": worse,
        "adaptra_mean_gap": mean(adaptra_gaps),
        "adaptra_worst_gap": max(adaptra_gaps),
        "mean_gap_to_bound": mean(to_bound),
    }


def interleaved_quality() -> dict[str, float]:
    gaps, stock_gaps, worse, seconds, cases = [], [], 0, [], read_cases(INTERLEAVED_CASES)
    for case in cases:
        problem, best_ms = to_problem(case), case["reference_ms"]["best_known"]
        started, stock = time.perf_counter(), interleaved_one_f_one_b(problem)
        validate(problem, order := plan(problem))
        seconds.append(time.perf_counter() - started)
        assert stock, "every case has a shape that torch takes"
        worse += makespan(problem, order) > makespan(problem, stock)
        gaps.append(makespan(problem, order) / best_ms - 1)
        stock_gaps.append(makespan(problem, stock) / best_ms - 1)
    return {
        "cases": len(cases),
        "proven_optimal": sum(case["reference_ms"]["proven_optimal"] for case in cases),
        "mean_gap": mean(gaps),
        "worst_gap": max(gaps),
        "better_than_known": sum(gap < 0 for gap in gaps),
        "worse_than_torch": worse,
        "torch_mean_gap": mean(stock_gaps),
        "worst_seconds": max(seconds),
    }


def hard_problem(stages: int, microbatches: int, seed: int) -> Problem:
    """Uneven, with tight memory and slow links, so that the planner spends its whole budget."""
    dice = random.Random(seed)

    def times(low: float, high: float) -> tuple[float, ...]:
        return tuple(dice.uniform(low, high) for _ in range(stages))

    delays = tuple(dice.choice([0.0, 0.0, dice.uniform(10, 60)]) for _ in range(stages - 1))
    return Problem(
        microbatches=microbatches,
        forward_ms=times(7, 12),
        backward_ms=times(10, 14),
        weight_ms=times(5, 9),
        link_delay_ms=delays,
        link_gap_ms=tuple(map(Gaps, delays, delays)) if seed % 2 else (),
        max_activations=(dice.randint(stages, 2 * stages),) * stages,
    )


def speed(stages: int, microbatches: int, count: int) -> dict[str, float]:
    seconds, gaps, adaptra_gaps = [], [], []
    for seed in range(count):
        problem, started = hard_problem(stages, microbatches, seed), time.perf_counter()
        order = plan(problem)
        seconds.append(time.perf_counter() - started)
        bound = lower_bound(problem)
        gaps.append(makespan(problem, order) / bound - 1)
        adaptra_gaps.append(makespan(problem, adaptra(problem)) / bound - 1)
    return {
        "worst_seconds": max(seconds),
        "mean_gap_to_bound": mean(gaps),
        "adaptra_mean_gap_to_bound": mean(adaptra_gaps),
    }


def main() -> None:
    sets = {name: quality(name) for name in CASE_FILES} | {"interleaved": interleaved_quality()}
    sets |= {f"{s}x{m}": speed(s, m, count) for (s, m), count in _TIMED_SHAPES.items()}
    names = dict.fromkeys(name for figures in sets.values() for name in figures)

    def shown(name: str, value: float | None) -> str:
        return "" if value is None else f"{value:.2%}" if "gap" in name else f"{value:.3g}"

    publish(
        "plan",
        {f"{key}.{name}": value for key, each in sets.items() for name, value in each.items()},
        "Plans against the best known, and the time to make them",
        [("Figure", *sets), *((n, *(shown(n, s.get(n)) for s in sets.values())) for n in names)],
    )


if __name__ == "__main__":
    main()
