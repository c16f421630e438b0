"""The planner: simulate a step under each of a few greedy rules, and keep the best order."""

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from paceline.pipeline.evaluator import peak_activations
from paceline.pipeline.model import Operation, Order, Problem
from paceline.pipeline.timeline import B, F, Timeline, W


@dataclass(frozen=True)
class _Rule:
    first: Operation | None
    """Which of F and B runs when both could; None takes turns. W only fills gaps."""
    lead: tuple[int, ...]
    """How far each stage's forwards may run ahead of its backwards."""
    patience: float
    """Idle for up to this share of a W, where starting one would hold up an F or a B."""
    eager_stages: int
    """This many first stages run a W at once when only their cap holds back an F."""


def plan(problem: Problem) -> Order:
    """The quickest order found within the caps; of equals, the one that holds least memory."""

    def rank(candidate: tuple[float, Order]) -> tuple[float, int]:
        cost, order = candidate
        return round(cost, 6), sum(map(peak_activations, order))

    return min((_simulate(problem, rule) for rule in _rules(problem)), key=rank)[1]


def _rules(problem: Problem) -> Iterator[_Rule]:
    leads = dict.fromkeys([_absorbing_lead(problem), problem.max_activations])
    eager = dict.fromkeys([0, 1, problem.stages - 1])
    return itertools.starmap(_Rule, itertools.product((B, F, None), leads, (0.0, 0.5), eager))


def _absorbing_lead(problem: Problem) -> tuple[int, ...]:
    """The least leads that hide every link's delay: Adaptra's absorption condition."""
    both_ways = [f + b for f, b in zip(problem.forward_ms, problem.backward_ms, strict=True)]
    lead = [1]
    for stage in reversed(range(problem.stages - 1)):
        to_hide = both_ways[stage] + 2 * problem.link_delay_ms[stage]
        slack = math.ceil(to_hide / both_ways[stage + 1]) if both_ways[stage + 1] else 0
        lead.insert(0, lead[0] + max(2, slack))
    return tuple(map(min, lead, problem.max_activations))


def _simulate(problem: Problem, rule: _Rule) -> tuple[float, Order]:
    timeline = Timeline(problem)
    orders: list[list[Operation]] = [[] for _ in range(problem.stages)]
    turn = [F] * problem.stages

    def choose(stage: int, now: float) -> Operation | None:
        forwards = timeline.done(stage, F)
        within_cap = forwards - timeline.done(stage, W) < problem.max_activations[stage]
        within_lead = forwards - timeline.done(stage, B) < rule.lead[stage]
        weight_ready = timeline.ready_at(stage, W) <= now
        held_by_cap = within_lead and not within_cap and timeline.ready_at(stage, F) < math.inf
        if weight_ready and held_by_cap and stage < rule.eager_stages:
            return W

        allowed = (F, B) if within_cap and within_lead else (B,)
        by_priority = (F, B) if (rule.first or turn[stage]) is F else (B, F)
        ready = {op: timeline.ready_at(stage, op) for op in by_priority if op in allowed}
        for kind, time in ready.items():
            if time <= now:
                return kind
        worth_idling = min(ready.values()) < now + rule.patience * problem.weight_ms[stage]
        return W if weight_ready and not worth_idling else None

    # A stage looks for work when it falls free, and when a tensor arrives.
    wakeups = [(0.0, 0)]
    while wakeups:
        now, stage = heapq.heappop(wakeups)
        if now < timeline.free_at[stage] or (kind := choose(stage, now)) is None:
            continue
        timeline.run(stage, kind, not_before=now)
        orders[stage].append(kind)
        end = timeline.free_at[stage]
        heapq.heappush(wakeups, (end, stage))
        if kind is not W:
            turn[stage] = B if kind is F else F
            receiver = stage + 1 if kind is F else stage - 1
            if 0 <= receiver < problem.stages:
                delay = problem.link_delay_ms[min(stage, receiver)]
                heapq.heappush(wakeups, (end + delay, receiver))

    # A job whose stages meet after each step pays the makespan, and any other the longest span.
    cost = max(timeline.free_at) + timeline.longest_span()
    return cost, tuple("".join(order) for order in orders)
