"""Writes the interleaved cases, each with the best step time that an exact solver finds.

It needs `pip install ortools`, and takes about ten minutes. The solver's model is stated here
afresh, and shares no rule with the planner's. It starts from the planner's plan, so the best known
is never worse than that plan was.
"""

import json
import random
from collections import defaultdict
from itertools import pairwise, product
from pathlib import Path
from typing import Any

from ortools.sat.python import cp_model

from paceline.analysis.plans.case import to_problem
from paceline.pipeline import Problem, interleaved_one_f_one_b, peak_activations, plan, timetable

_FILE = Path(__file__).parent / "data/pipeline-cases-interleaved.json"
_SHAPES = (2, 2, 8), (2, 2, 16), (2, 3, 8), (3, 2, 12), (4, 2, 8), (4, 2, 16)
_CASES, _SECONDS, _WORKERS = 24, 25, 8


def make_case(seed: int) -> dict[str, Any]:
    """Uneven stages, one slow link, and from one to two times the activations of torch's order."""
    dice, (ranks, chunks, microbatches) = random.Random(seed), _SHAPES[seed % len(_SHAPES)]
    split, serial = seed % 4 == 3, seed % 5 == 4

    def times(low: int, high: int) -> list[int]:
        return [dice.randint(low, high) for _ in range(ranks * chunks)]

    delays = [0] * (ranks if ranks > 2 else 1)
    delays[dice.randrange(len(delays))] = dice.randint(5, 15) if serial else dice.randint(10, 60)
    case = {
        "name": f"interleaved{seed}",
        "stages": ranks * chunks,
        "ranks": ranks,
        "microbatches": microbatches,
        "forward_ms": times(8, 12),
        "backward_ms": times(9, 13) if split else times(16, 24),
        "weight_ms": times(6, 10) if split else 0,
        "link_delay_ms": delays,
        "link_model": "serial" if serial else "latency",
    }
    stock = interleaved_one_f_one_b(to_problem(case))
    assert stock
    room = dice.choice([1, 1.5, 2])
    return case | {"max_activations": int(room * max(map(peak_activations, stock)))}


def solve(problem: Problem) -> dict[str, object]:
    model, known = cp_model.CpModel(), timetable(problem, plan(problem))
    horizon = round(max(slots[-1].end_ms for slots in known))
    kinds = "FB" if problem.whole_backward else "FBW"
    times = {"F": problem.forward_ms, "B": problem.backward_ms, "W": problem.weight_ms}
    stages, batches = range(problem.stages), range(problem.microbatches)

    def moment() -> Any:
        return model.new_int_var(0, horizon, "")

    start = {key: moment() for key in product(stages, kinds, batches)}
    end = {(s, k, m): at + int(times[k][s]) for (s, k, m), at in start.items()}
    busy, held = defaultdict[object, list[Any]](list), defaultdict[int, list[Any]](list)
    for (s, k, m), at in start.items():
        busy[problem.placement[s]].append(
            model.new_fixed_size_interval_var(at, int(times[k][s]), "")
        )
        if m:
            model.add(at >= end[s, k, m - 1])
    for s, m in product(stages, batches):
        for first, then in pairwise(kinds):
            model.add(start[s, then, m] >= end[s, first, m])
        span = model.new_interval_var(start[s, "F", m], moment(), end[s, kinds[-1], m], "")
        held[problem.placement[s]].append(span)

    # A serial link takes its transfers in any order here, which can only make the best better.
    for (s, link), m in product(enumerate(map(problem.link_after, stages[:-1])), batches):
        assert link is not None
        delay = int(problem.link_delay_ms[link])
        for sender, receiver, k in (s, s + 1, "F"), (s + 1, s, "B"):
            leaves = end[sender, k, m]
            if any(problem.link_gap_ms[link]):
                model.add((queued := moment()) >= leaves)
                leaves, way = queued, (link, problem.placement[sender])
                busy[way].append(model.new_fixed_size_interval_var(leaves, delay, ""))
            model.add(start[receiver, k, m] >= leaves + delay)

    for intervals in busy.values():
        model.add_no_overlap(intervals)
    for rank, spans in held.items():
        model.add_cumulative(spans, [1] * len(spans), problem.max_activations[rank])
    for slot in (slot for slots in known for slot in slots):
        model.add_hint(start[slot.stage, slot.operation, slot.microbatch], round(slot.start_ms))
    model.add_max_equality(last := moment(), [end[s, kinds[-1], batches[-1]] for s in stages])
    model.minimize(last)

    solver = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds, solver.parameters.num_workers = _SECONDS, _WORKERS
    status = solver.solve(model)
    assert status in (cp_model.OPTIMAL, cp_model.FEASIBLE), "it must allow the planner's plan"
    return {
        "best_known": round(solver.objective_value),
        "proven_optimal": status == cp_model.OPTIMAL,
        "lower_bound": round(solver.best_objective_bound),
    }


def main() -> None:
    lines = []
    for case in map(make_case, range(_CASES)):
        lines.append(json.dumps(case | {"reference_ms": solve(to_problem(case))}))
        print(lines[-1], flush=True)
    _FILE.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
