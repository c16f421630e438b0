"""The model's rules for when an operation may start, shared by the evaluator and the planner."""

import math

from paceline.pipeline.model import Operation, Problem

F, B, W = Operation.FORWARD, Operation.BACKWARD, Operation.WEIGHT


class Timeline:
    """One step, filled in an operation at a time."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._duration = {F: problem.forward_ms, B: problem.backward_ms, W: problem.weight_ms}
        self._ends: list[dict[Operation, list[float]]] = [
            {kind: [] for kind in Operation} for _ in range(problem.stages)
        ]
        self.free_at = [0.0] * problem.stages

    def done(self, stage: int, kind: Operation) -> int:
        return len(self._ends[stage][kind])

    def ready_at(self, stage: int, kind: Operation) -> float:
        """When the stage has the input for its next such operation; inf if none is on its way."""
        problem, microbatch = self._problem, len(self._ends[stage][kind])
        if kind is W:
            source, delay = self._ends[stage][B], 0.0
        elif kind is B and stage == problem.stages - 1:
            source, delay = self._ends[stage][F], 0.0
        elif kind is B:
            source, delay = self._ends[stage + 1][B], problem.link_delay_ms[stage]
        elif stage > 0:
            source, delay = self._ends[stage - 1][F], problem.link_delay_ms[stage - 1]
        else:
            return 0.0 if microbatch < problem.microbatches else math.inf
        return source[microbatch] + delay if microbatch < len(source) else math.inf

    def longest_span(self) -> float:
        """The longest that any stage takes from its first operation to its last.

        Where nothing makes the stages meet between steps, the next step can follow this soon.
        """
        return max(
            self.free_at[stage] - (ends[F][0] - self._problem.forward_ms[stage])
            for stage, ends in enumerate(self._ends)
        )

    def run(self, stage: int, kind: Operation, not_before: float = 0.0) -> None:
        start = max(self.free_at[stage], self.ready_at(stage, kind), not_before)
        self.free_at[stage] = start + self._duration[kind][stage]
        self._ends[stage][kind].append(self.free_at[stage])
