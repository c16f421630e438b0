"""The published schedules that a plan is compared with."""

from dataclasses import replace

from paceline.pipeline.absorption import leads, slack_needed
from paceline.pipeline.evaluator import makespan
from paceline.pipeline.greedy import Rule, follow
from paceline.pipeline.model import Order, Problem, spell


def one_f_one_b(problem: Problem) -> Order:
    """For one stage a rank. Its warm-up is cut short where a cap demands it."""
    return tuple(
        "F" * lead + "BWF" * (problem.microbatches - lead) + "BW" * lead
        for lead in leads(problem, [1] * (problem.stages - 1))
    )


def interleaved_one_f_one_b(problem: Problem) -> Order | None:
    """Interleaved 1F1B (arXiv 2104.04473) as torch runs it, whatever the caps.

    None for a shape that torch refuses.
    """
    ranks, microbatches = problem.ranks, problem.microbatches
    chunks, rounds = problem.stages // ranks, max(1, microbatches // ranks)
    if microbatches % rounds or problem.stage_ranks != tuple(range(ranks)) * chunks:
        return None
    size = microbatches // rounds

    def order(rank: int) -> str:
        own = problem.stages_on(rank)
        forwards = [(stage, "F") for stage in own for _ in range(size)] * rounds
        backwards = [(stage, "BW") for stage in own[::-1] for _ in range(size)] * rounds
        warm_up = (chunks - 1) * size + 2 * (ranks - 1 - rank)
        steady = [op for pair in zip(forwards[warm_up:], backwards, strict=False) for op in pair]
        return spell([*forwards[:warm_up], *steady, *backwards[len(steady) // 2 :]], rank)

    return tuple(map(order, range(ranks)))


def one_f_one_b_ms(problem: Problem) -> float:
    """1F1B's step time, for one stage a rank."""
    return whole_backward_ms(problem, one_f_one_b(problem))


def whole_backward_ms(problem: Problem, order: Order) -> float:
    """The step time if a gradient is sent only after the whole backward pass, and with no cap."""
    whole = replace(
        problem,
        backward_ms=tuple(map(sum, zip(problem.backward_ms, problem.weight_ms, strict=True))),
        weight_ms=(0.0,) * problem.stages,
        max_activations=(problem.microbatches * problem.stages,) * problem.ranks,
    )
    return makespan(whole, order)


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
