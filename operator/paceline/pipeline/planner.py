"""The planner: make a plan under each of many greedy rules, then improve the best by search.

Budgets count work, never time, so that every machine makes the same plan.
"""

from collections.abc import Iterator
from itertools import islice, product
from operator import le

from paceline.pipeline.absorption import leads, slack_needed
from paceline.pipeline.bound import lower_bound
from paceline.pipeline.classics import adaptra, interleaved_one_f_one_b, zero_bubble
from paceline.pipeline.evaluator import PlanError, peak_activations, run
from paceline.pipeline.greedy import Rule, follow
from paceline.pipeline.model import Operation, Order, Problem
from paceline.pipeline.search import TOLERANCE_MS, improve

# In operations visited. A simulation or a move visits every one.
_GREEDY_BUDGET = 800_000
_SEARCH_BUDGET = 2_500_000
_MOVE_OVERHEAD = 250
_FEWEST_RULES = 2
_SEARCHES = 12
_ADMISSIONS = 8
_PRIORITIES = None, Operation.FORWARD, Operation.BACKWARD


def plan(problem: Problem, effort: float = 1.0) -> Order:
    """The quickest order found within the caps.

    It is never slower than Adaptra's or, with several stages a rank, than torch's interleaved
    order if that fits. Raises PlanError if a rank has no room for one microbatch on each stage.

    Args:
        effort: Scales the budgets. At 1, eight stages of 32 microbatches take up to a second.
    """
    for holder, cap in enumerate(problem.max_activations):
        if cap < (least := len(problem.stages_on(holder))):
            raise PlanError(f"over the cap: rank {holder} needs room for {least} activations")

    def rank(order: Order) -> tuple[float, float, int, Order]:
        timed, memory = run(problem, order), sum(map(peak_activations, order))
        return round(timed.makespan, 7), round(timed.longest_span, 7), memory, order

    rules = _interleaved_rules(problem) if problem.stage_ranks else _rules(problem)
    rule_count = max(_FEWEST_RULES, int(effort * _GREEDY_BUDGET / problem.operations))
    greedy = (follow(problem, rule) for rule in islice(rules, rule_count))
    ranked = sorted(map(rank, {*_classics(problem), *greedy}))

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


def _classics(problem: Problem) -> Iterator[Order]:
    if not problem.stage_ranks:
        yield from (adaptra(problem), zero_bubble(problem))
    elif (order := interleaved_one_f_one_b(problem)) and all(
        map(le, map(peak_activations, order), problem.max_activations)
    ):
        yield order


def _rules(problem: Problem) -> Iterator[Rule]:
    """The most often useful come first, since a large problem gets only some."""
    absorbing = leads(problem, [max(2, needed) for needed in slack_needed(problem)])
    for eager_ranks, patience, first, lead in product(
        dict.fromkeys([0, 1, problem.stages - 1]),
        (0.0, 0.5),
        _PRIORITIES,
        dict.fromkeys([absorbing, problem.max_activations]),
    ):
        yield Rule(lead=lead, first=first, patience=patience, eager_ranks=eager_ranks)


def _interleaved_rules(problem: Problem) -> Iterator[Rule]:
    """What matters most is how many microbatches the first stage lets in at once.

    Too few leave ranks idle, and too many leave its rank no room for its later stages.
    """
    most = min(problem.microbatches, problem.max_activations[0])
    likeliest = 2 * problem.max_activations[0] / (len(problem.stages_on(0)) + 1)
    admitted = sorted(range(1, most + 1), key=lambda count: abs(count - likeliest))
    # The last stage has the loss, and so the largest activations. It gains nothing by a lead.
    later = *(problem.microbatches,) * (problem.stages - 2), 1
    for stages_first, eager_ranks, count, first in product(
        ((True, False), (True, True), (False, True), (False, False)),
        (0,) if problem.whole_backward else (0, problem.ranks),
        admitted[:_ADMISSIONS],
        _PRIORITIES,
    ):
        lead = count, *later
        yield Rule(lead=lead, first=first, eager_ranks=eager_ranks, later_stage_first=stages_first)
