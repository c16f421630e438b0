"""A problem's best plan, and what it is measured against."""

from dataclasses import dataclass, replace

from paceline.pipeline import (
    Order,
    Problem,
    lower_bound,
    makespan,
    one_f_one_b_ms,
    peak_activations,
    plan,
    zero_bubble,
)

_SIDE_EFFORT = 0.15


@dataclass(frozen=True)
class Study:
    problem: Problem
    order: Order
    makespan_ms: float
    lower_bound_ms: float
    one_f_one_b_ms: float
    zero_bubble_order: Order
    zero_bubble_ms: float

    @property
    def gap(self) -> float:
        return self.makespan_ms / self.lower_bound_ms - 1 if self.lower_bound_ms else 0.0

    def to_json(self) -> dict[str, object]:
        return {
            "makespan_ms": self.makespan_ms,
            "lower_bound_ms": self.lower_bound_ms,
            "order": self.order,
            "peak_activations": list(map(peak_activations, self.order)),
            "1f1b_ms": self.one_f_one_b_ms,
            "zero_bubble_ms": self.zero_bubble_ms,
        }


def study(problem: Problem) -> Study:
    order, unaware = plan(problem), zero_bubble(problem)
    step_ms = round(makespan(problem, order), 9)
    return Study(
        problem=problem,
        order=order,
        makespan_ms=step_ms,
        # Both are long sums, taken in different orders, so equal ones may differ in the last digit.
        lower_bound_ms=step_ms if abs((bound := lower_bound(problem)) - step_ms) < 1e-6 else bound,
        one_f_one_b_ms=round(one_f_one_b_ms(problem), 9),
        zero_bubble_order=unaware,
        zero_bubble_ms=round(makespan(problem, unaware), 9),
    )


def with_more_memory(known: Study) -> list[tuple[int, float]]:
    """Step times with 1, 2, 4 and so on more activations a stage, for as long as they fall."""
    problem = known.problem

    def roomier(extra: int) -> Problem:
        caps = (min(cap + extra, problem.microbatches) for cap in problem.max_activations)
        return replace(problem, max_activations=tuple(caps))

    most = problem.microbatches - min(problem.max_activations)
    floor_ms, best_ms, gains = lower_bound(roomier(most)), known.makespan_ms, []
    # A large problem takes longer to plan, and one more activation means less to it.
    base = 2 if problem.operations < 4000 else 8
    for extra in sorted({min(base**power, most) for power in range(10)} - {0}):
        if best_ms <= floor_ms * 1.0005:
            break
        larger = roomier(extra)
        if (step_ms := makespan(larger, plan(larger, _SIDE_EFFORT))) < best_ms * 0.9995:
            best_ms = step_ms
            gains.append((extra, step_ms))
    return gains
