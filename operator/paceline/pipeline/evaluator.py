"""How long a plan takes, and whether it is safe to run."""

import itertools
import math
from collections import Counter, deque

from paceline.pipeline.model import Operation, Order, Problem
from paceline.pipeline.timeline import F, Timeline, W


class PlanError(ValueError):
    """A plan that cannot be run. The message says why."""


def makespan(problem: Problem, order: Order) -> float:
    """Milliseconds from a complete plan's first operation to its last."""
    timeline = Timeline(problem)
    remaining = [deque(map(Operation, operations)) for operations in order]
    progressed = True
    while progressed:
        progressed = False
        for stage, queue in enumerate(remaining):
            while queue and timeline.ready_at(stage, queue[0]) < math.inf:
                timeline.run(stage, queue.popleft())
                progressed = True

    stuck = [
        f"stage {stage} at {queue[0]}{timeline.done(stage, queue[0])}"
        for stage, queue in enumerate(remaining)
        if queue
    ]
    if stuck:
        raise PlanError(f"deadlock: it would stop with {', '.join(stuck)}")
    return max(timeline.free_at)


def peak_activations(operations: str) -> int:
    """The most microbatches that one stage's order holds at once."""
    return max(itertools.accumulate((op == F) - (op == W) for op in operations), default=0)


def validate(problem: Problem, order: Order) -> None:
    """Raise PlanError unless the plan is complete, within each cap and free of deadlock."""
    if len(order) != problem.stages:
        raise PlanError(f"incomplete: it has {len(order)} stages, and the job {problem.stages}")
    complete = Counter(dict.fromkeys(map(str, Operation), problem.microbatches))
    for stage, (operations, cap) in enumerate(zip(order, problem.max_activations, strict=True)):
        if Counter(operations) != complete:
            raise PlanError(
                f"incomplete: stage {stage} must have {problem.microbatches} each of F, B and W, "
                "and nothing else"
            )
        if (peak := peak_activations(operations)) > cap:
            raise PlanError(f"over the cap: stage {stage} would hold {peak} activations of {cap}")
    makespan(problem, order)
