"""A problem's best plan, and what it is measured against."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from paceline.pipeline import (
    Order,
    Problem,
    interleaved_one_f_one_b,
    lower_bound,
    makespan,
    one_f_one_b,
    peak_activations,
    plan,
    whole_backward_ms,
    zero_bubble,
)

_SIDE_EFFORT = 0.15


class Classic(NamedTuple):
    """A published schedule, under the same links."""

    order: Order
    ms: float


@dataclass(frozen=True)
class Study:
    problem: Problem
    order: Order
    makespan_ms: float
    lower_bound_ms: float
    one_f_one_b: Classic | None
    """Interleaved, if ranks hold several stages. None for a shape that torch refuses."""
    zero_bubble: Classic | None
    """Only for one stage a rank."""

    @property
    def gap(self) -> float:
        return self.makespan_ms / self.lower_bound_ms - 1 if self.lower_bound_ms else 0.0

    @property
    def classics(self) -> dict[str, Classic]:
        stock = "Interleaved 1F1B" if self.problem.stage_ranks else "1F1B"
        named = {stock: self.one_f_one_b, "Zero-bubble": self.zero_bubble}
        return {name: classic for name, classic in named.items() if classic}

    def to_json(self) -> dict[str, object]:
        return {
            "makespan_ms": self.makespan_ms,
            "lower_bound_ms": self.lower_bound_ms,
            "order": self.order,
            "peak_activations": list(map(peak_activations, self.order)),
            "1f1b_ms": self.one_f_one_b and self.one_f_one_b.ms,
            "zero_bubble_ms": self.zero_bubble and self.zero_bubble.ms,
        }


def study(problem: Problem) -> Study:
    order, interleaved = plan(problem), bool(problem.stage_ranks)
    stock = interleaved_one_f_one_b(problem) if interleaved else one_f_one_b(problem)
    unaware = None if interleaved else zero_bubble(problem)
    step_ms = round(makespan(problem, order), 9)
    return Study(
        problem=problem,
        order=order,
        makespan_ms=step_ms,
        # Both are long sums, taken in different orders, so equal ones may differ in the last digit.
        lower_bound_ms=step_ms if abs((bound := lower_bound(problem)) - step_ms) < 1e-6 else bound,
        one_f_one_b=Classic(stock, round(whole_backward_ms(problem, stock), 9)) if stock else None,
        zero_bubble=Classic(unaware, round(makespan(problem, unaware), 9)) if unaware else None,
    )


def holder(problem: Problem) -> str:
    """The word for what a cap applies to."""
    return "rank" if problem.stage_ranks else "stage"


def with_more_memory(known: Study) -> list[tuple[int, float]]:
    """Step times with 1, 2, 4 and so on more activations a rank, for as long as they fall."""
    problem = known.problem
    everything = problem.microbatches * problem.stages // problem.ranks

    def roomier(extra: int) -> Problem:
        caps = (min(cap + extra, everything) for cap in problem.max_activations)
        return replace(problem, max_activations=tuple(caps))

    most = everything - min(problem.max_activations)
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
