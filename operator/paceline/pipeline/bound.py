"""A step time that no plan can beat."""

import heapq
import math

from paceline.pipeline.evaluator import run
from paceline.pipeline.graph import B, F, Graph, W
from paceline.pipeline.model import Problem


def lower_bound(problem: Problem) -> float:
    """Each task needs some time before it and some after, whatever the plan.

    Given those, a stage that may interrupt its operations has a best order that is easy to find
    (Jackson's rule). A real stage can do no better.
    """
    one_at_a_time = run(problem, ("FBW" * problem.microbatches,) * problem.stages)
    graph, stages = one_at_a_time.graph, range(problem.stages)
    chains = [graph.chain(stage, kind) for stage in stages for kind in (F, B, W)]
    before, after = graph.neighbours([*chains, *graph.arrivals])
    heads = _heads(graph, one_at_a_time.causal, before)
    tails = _tails(graph, one_at_a_time.causal, after)
    return max(
        _with_interruptions(
            [
                (heads[task], graph.duration[task], tails[task] - graph.duration[task])
                for task in range(graph.chain(stage, F).start, graph.chain(stage, W).stop)
            ]
        )
        for stage in stages
    )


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
    for task in reversed(causal):
        sink = graph.sink[task]
        own = graph.duration[task] + max(tails[after[task]], tails[gated[task]])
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
