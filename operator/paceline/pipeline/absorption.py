"""Adaptra's account of why a plan suffers from a slow link.

A stage warms up with the forwards before its first B. A link's slack is how many more the stage
before it runs than the stage after. That work must cover the link's round trip, or the delay is
paid again and again.
"""

import math
from itertools import accumulate, pairwise

from paceline.pipeline.model import Operation, Order, Problem


def slack(order: Order) -> tuple[int, ...]:
    """Each link's slack under a plan."""
    warm_ups = (stage.index(Operation.BACKWARD) for stage in order)
    return tuple(here - there for here, there in pairwise(warm_ups))


def slack_needed(problem: Problem) -> tuple[int, ...]:
    """Each link's least slack D for which F + B + 2 * delay <= D * (F' + B') of the next stage."""
    both_ways = [f + b for f, b in zip(problem.forward_ms, problem.backward_ms, strict=True)]
    return tuple(
        math.ceil(min(problem.microbatches, (here + 2 * delay) / there) - 1e-9) if there else 0
        for (here, there), delay in zip(pairwise(both_ways), problem.link_delay_ms, strict=True)
    )


def leads(problem: Problem, slacks: list[int]) -> tuple[int, ...]:
    """How far each stage runs ahead to give the links these slacks, as far as memory allows."""
    wanted = list(accumulate(reversed(slacks), initial=1))[::-1]
    room = accumulate(problem.max_activations, min)
    return tuple(min(*limits, problem.microbatches) for limits in zip(wanted, room, strict=True))
