"""The best fixed plan that can be found for a slow link of known delay and unknown place."""

import itertools
import math
import random
import re
from dataclasses import replace
from statistics import mean

from paceline.pipeline import Order, PlanError, Problem, makespan, peak_activations, plan

_SHARES = 0.0, 0.2, 0.35, 0.5, 1.0
_STARTS, _SWAPS = 3, 12_000


def hedged_plan(healthy: Problem, delay_ms: float) -> Order:
    """It has the least mean step time over the healthy case and each link being the slow one."""
    links = range(healthy.stages - 1)
    cases = [healthy, *(healthy.with_link(link, delay_ms) for link in links)]

    def cost(order: Order) -> float:
        try:
            return mean(makespan(case, order) for case in cases)
        except PlanError:
            return math.inf

    spreads = itertools.product([share * delay_ms for share in _SHARES], repeat=len(links))
    candidates = {plan(replace(healthy, link_delay_ms=delays), effort=0.03) for delays in spreads}
    ranked = sorted((cost(order), order) for order in candidates)

    dice, best = random.Random(0), ranked[0]
    for current in ranked[:_STARTS]:
        for swap in range(_SWAPS):
            temperature = healthy.forward_ms[0] / 10 * (1 - swap / _SWAPS)
            order = _shifted(current[1], healthy, dice)
            if (step_ms := cost(order)) <= current[0] + dice.expovariate(1) * temperature:
                current = step_ms, order
                best = min(best, current)
    return best[1]


def _shifted(order: Order, problem: Problem, dice: random.Random) -> Order:
    """With one forward or whole backward pass moved by a few places."""
    while True:
        stage = dice.randrange(problem.stages)
        operations = re.findall("F|BW", order[stage])
        place = dice.randrange(len(operations))
        operations.insert(max(0, place + dice.randint(-3, 3)), operations.pop(place))
        moved = "".join(operations)
        if moved != order[stage] and peak_activations(moved) <= problem.max_activations[stage]:
            return (*order[:stage], moved, *order[stage + 1 :])
