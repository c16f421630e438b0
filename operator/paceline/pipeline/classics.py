"""The published schedules that a plan is compared with."""

from dataclasses import replace

from paceline.pipeline.absorption import leads, slack_needed
from paceline.pipeline.evaluator import makespan
from paceline.pipeline.greedy import Rule, follow
from paceline.pipeline.model import Order, Problem


def one_f_one_b_ms(problem: Problem) -> float:
    """1F1B's step time. It sends a gradient only after the whole backward pass."""
    whole = tuple(b + w for b, w in zip(problem.backward_ms, problem.weight_ms, strict=True))
    order = tuple(
        "F" * lead + "BWF" * (problem.microbatches - lead) + "BW" * lead
        for lead in leads(problem, [1] * (problem.stages - 1))
    )
    return makespan(replace(problem, backward_ms=whole, weight_ms=(0.0,) * len(whole)), order)


def zero_bubble(problem: Problem) -> Order:
    """A zero-bubble plan (arXiv 2401.10241) within the caps, made for links with no delay."""
    instant = (0.0,) * (problem.stages - 1)
    healthy = replace(problem, link_delay_ms=instant, link_gap_ms=())
    warm_up = leads(problem, [2] * len(instant))
    return follow(healthy, Rule(lead=warm_up, warm_up=warm_up))


def adaptra(problem: Problem) -> Order:
    """Adaptra's algorithms 2 and 3, held to the caps that they would ignore."""
    # The paper's limit leaves no slack at all with few microbatches.
    most = max(2, problem.microbatches - 2 * problem.stages)
    slacks = [min(most, max(2, needed)) for needed in slack_needed(problem)]
    return follow(problem, Rule(lead=problem.max_activations, warm_up=leads(problem, slacks)))
