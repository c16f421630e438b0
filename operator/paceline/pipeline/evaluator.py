"""How long a plan takes, and whether it is safe to run."""

import itertools
from collections import Counter
from dataclasses import dataclass

from paceline.pipeline.graph import LETTERS, Graph, graph_of
from paceline.pipeline.model import Operation, Order, Problem, actions


class PlanError(ValueError):
    """A plan that cannot be run. The message says why."""


@dataclass(frozen=True)
class Slot:
    operation: Operation
    microbatch: int
    start_ms: float
    end_ms: float
    stage: int = 0


@dataclass(frozen=True)
class Run:
    """A plan in which every task starts as early as it can."""

    graph: Graph
    sequences: list[list[int]]
    start: list[float]
    causal: list[int]
    """All tasks, each after every one that it waits for."""

    @property
    def makespan(self) -> float:
        return max(end for _, end in self._extents())

    @property
    def longest_span(self) -> float:
        """Where nothing makes the ranks meet between steps, the next can follow this soon."""
        return max(end - start for start, end in self._extents())

    def _extents(self) -> list[tuple[float, float]]:
        return [
            (self.start[tasks[0]], self.start[tasks[-1]] + self.graph.duration[tasks[-1]])
            for tasks in self.sequences[: self.graph.problem.ranks]
        ]


def run(problem: Problem, order: Order) -> Run:
    """Evaluate a complete plan that keeps to its caps. Raises PlanError if it deadlocks."""
    graph = graph_of(problem)
    sequences = graph.sequences(order)
    source, gate, lag, duration = graph.source, graph.gate, graph.lag, graph.duration
    before, after = graph.neighbours(sequences)
    start, done = [0.0] * (graph.none + 1), [False] * graph.none + [True]

    causal, candidates = [], [tasks[0] for tasks in sequences]
    while candidates:
        task = candidates.pop()
        while not done[task] and done[before[task]] and done[source[task]] and done[gate[task]]:
            free = start[before[task]] + duration[before[task]]
            start[task], done[task] = max(free, start[source[task]] + lag[task]), True
            causal.append(task)
            candidates.append(graph.sink[task])
            task = after[task]

    if len(causal) < graph.none:
        waiting = (next((t for t in tasks if not done[t]), None) for tasks in sequences)
        stuck = ", ".join(
            f"stage {stage} at {LETTERS[kind]}{task % problem.microbatches}"
            for task in itertools.islice(waiting, problem.ranks)
            if task is not None
            for stage, kind in [graph.stage_and_kind(task)]
        )
        raise PlanError(f"deadlock: it would stop with {stuck}")
    return Run(graph, sequences, start, causal)


def makespan(problem: Problem, order: Order) -> float:
    """Milliseconds from a valid plan's first operation to its last."""
    return run(problem, order).makespan


def timetable(problem: Problem, order: Order) -> list[list[Slot]]:
    """When each rank runs each operation of a valid plan. A whole backward pass is one B."""
    timed = run(problem, order)

    def slot(task: int) -> Slot:
        (stage, kind), start = timed.graph.stage_and_kind(task), timed.start[task]
        end = start + timed.graph.duration[task]
        return Slot(Operation(LETTERS[kind]), task % problem.microbatches, start, end, stage)

    return [list(map(slot, tasks)) for tasks in timed.sequences[: problem.ranks]]


def peak_activations(operations: str) -> int:
    """The most microbatches that one rank's order holds at once."""
    changes = ((op == Operation.FORWARD) - (op == Operation.WEIGHT) for op in operations)
    return max(itertools.accumulate(changes), default=0)


def validate(problem: Problem, order: Order) -> None:
    """Raise PlanError unless the plan is complete, within each cap and free of deadlock."""
    holder = "rank" if problem.stage_ranks else "stage"
    if len(order) != problem.ranks:
        raise PlanError(f"incomplete: it has {len(order)} {holder}s, and the job {problem.ranks}")
    for rank, (operations, cap) in enumerate(zip(order, problem.max_activations, strict=True)):
        complete = itertools.product(problem.stages_on(rank), Operation)
        if _counted(operations, rank) != dict.fromkeys(complete, problem.microbatches):
            raise PlanError(
                f"incomplete: {holder} {rank} must have {problem.microbatches} each of F, B and W"
                f"{' for each of its stages' * bool(problem.stage_ranks)}, and nothing else"
            )
        if (peak := peak_activations(operations)) > cap:
            raise PlanError(f"over the cap: {holder} {rank} would hold {peak} activations of {cap}")
    run(Problem.even(problem.microbatches, problem.max_activations, problem.stage_ranks), order)


def _counted(operations: str, rank: int) -> Counter[tuple[int, Operation]] | None:
    try:
        return Counter((stage, operation) for stage, operation, _ in actions(operations, rank))
    except ValueError:
        return None
