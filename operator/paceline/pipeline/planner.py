"""The planner: make a plan under each of many greedy rules, then improve the best by search.

Budgets count work, never time, so that every machine makes the same plan.
"""

from collections.abc import Iterator
from itertools import islice, product

from paceline.pipeline.absorption import leads, slack_needed
from paceline.pipeline.bound import lower_bound
from paceline.pipeline.classics import adaptra, zero_bubble
from paceline.pipeline.evaluator import peak_activations, run
from paceline.pipeline.greedy import Rule, follow
from paceline.pipeline.model import Operation, Order, Problem
from paceline.pipeline.search import TOLERANCE_MS, improve

# In operations visited. A simulation or a move visits every one.
_GREEDY_BUDGET = 800_000
_SEARCH_BUDGET = 2_500_000
_MOVE_OVERHEAD = 250
_FEWEST_RULES = 2
_SEARCHES = 12


def plan(problem: Problem, effort: float = 1.0) -> Order:
    """The quickest order found within the caps. It is never slower than Adaptra's.

    Args:
        effort: Scales the budgets. At 1, eight stages of 32 microbatches take up to a second.
    """

    def rank(order: Order) -> tuple[float, float, int, Order]:
        timed, memory = run(problem, order), sum(map(peak_activations, order))
        return round(timed.makespan, 7), round(timed.longest_span, 7), memory, order

    rule_count = max(_FEWEST_RULES, int(effort * _GREEDY_BUDGET / problem.operations))
    greedy = (follow(problem, rule) for rule in islice(_rules(problem), rule_count))
    ranked = sorted(map(rank, {adaptra(problem), zero_bubble(problem), *greedy}))

    best, bound = ranked[0], lower_bound(problem)
    moves_left = int(effort * _SEARCH_BUDGET / (problem.operations + _MOVE_OVERHEAD))
    for *_, order in ranked[:_SEARCHES]:
        if not moves_left or best[0] < bound + TOLERANCE_MS:
            break
        improved = improve(run(problem, order), bound, moves_left)
        moves_left -= improved.moves
        if improved.order:
            best = min(best, rank(improved.order))
    return best[-1]


def _rules(problem: Problem) -> Iterator[Rule]:
    """The most often useful come first, since a large problem gets only some."""
    absorbing = leads(problem, [max(2, needed) for needed in slack_needed(problem)])
    for eager_stages, patience, first, lead in product(
        dict.fromkeys([0, 1, problem.stages - 1]),
        (0.0, 0.5),
        (None, Operation.FORWARD, Operation.BACKWARD),
        dict.fromkeys([absorbing, problem.max_activations]),
    ):
        yield Rule(lead=lead, first=first, patience=patience, eager_stages=eager_stages)
