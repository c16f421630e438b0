"""A step time that no plan can beat."""

import heapq
import math
from itertools import chain

from paceline.pipeline.evaluator import run
from paceline.pipeline.graph import Graph, graph_of
from paceline.pipeline.model import Order, Problem, spell


def lower_bound(problem: Problem) -> float:
    """Each task needs some time before it and some after, whatever the plan.

    Given those, a rank that may interrupt its operations has a best order that is easy to find
    (Jackson's rule). A real rank can do no better.
    """
    graph = graph_of(problem)
    chains = [[graph.chain(s, kind) for kind in graph.kinds] for s in range(problem.stages)]
    before, after = graph.neighbours([*chain.from_iterable(chains), *graph.arrivals])
    causal = run(problem, _one_at_a_time(problem)).causal
    heads, tails = _heads(graph, causal, before), _tails(graph, causal, after)
    return max(
        _with_interruptions(
            [
                (heads[task], graph.duration[task], tails[task] - graph.duration[task])
                for stage in problem.stages_on(rank)
                for task in chain.from_iterable(chains[stage])
            ]
        )
        for rank in range(problem.ranks)
    )


def _one_at_a_time(problem: Problem) -> Order:
    def order(rank: int) -> str:
        own = problem.stages_on(rank)
        there_and_back = [(stage, "F") for stage in own] + [(stage, "BW") for stage in own[::-1]]
        return spell(there_and_back * problem.microbatches, rank)

    return tuple(map(order, range(problem.ranks)))


def _heads(graph: Graph, causal: list[int], before: list[int]) -> list[float]:
    """The earliest that each task can start."""
    heads, duration = [0.0] * (graph.none + 1), graph.duration
    for task in causal:
        previous, gate = before[task], graph.gate[task]
        heads[task] = max(
            heads[graph.source[task]] + graph.lag[task],
            heads[previous] + duration[previous],
            heads[gate] + duration[gate],
        )
    return heads


def _tails(graph: Graph, causal: list[int], after: list[int]) -> list[float]:
    """The least time from each task's start to the step's end."""
    tails, gated = [0.0] * (graph.none + 1), [graph.none] * (graph.none + 1)
    duration = graph.durations_to_the_end(after)
    for task in reversed(causal):
        sink = graph.sink[task]
        own = duration[task] + max(tails[after[task]], tails[gated[task]])
        tails[task] = max(own, graph.lag[sink] + tails[sink])
        gated[graph.gate[task]] = task
    return tails


def _with_interruptions(tasks: list[tuple[float, float, float]]) -> float:
    """Of the tasks released, as (head, duration, tail), always run that with the longest tail."""
    tasks.sort()
    now = end = 0.0
    released: list[tuple[float, float]] = []
    for head, duration, tail in [*tasks, (math.inf, 0.0, 0.0)]:
        while released and now < head:
            negative_tail, left = heapq.heappop(released)
            if now + left > head:
                heapq.heappush(released, (negative_tail, now + left - head))
                break
            now += left
            end = max(end, now - negative_tail)
        now = head
        heapq.heappush(released, (-tail, duration))
    return end
