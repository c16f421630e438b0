"""A step as a graph of numbered tasks: the one place that holds the model's rules.

A task is an operation, or an arrival over a link that has a gap. Each waits for its input, and for
the task before it on its rank or link. Flat lists keep the planner's inner loops quick.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise

from paceline.pipeline.model import Operation, Order, Problem, actions, spell

LETTERS = "".join(Operation)
F, B, W = range(len(LETTERS))


class Graph:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.kinds = (F, B) if problem.whole_backward else (F, B, W)
        """The last of them frees a microbatch. A W that takes no time is no task."""
        microbatches = problem.microbatches
        times = zip(problem.forward_ms, problem.backward_ms, problem.weight_ms, strict=True)
        links = [problem.link_after(stage) for stage in range(problem.stages - 1)]
        queues = sum(bool(gap) for n in links if n is not None for gap in problem.link_gap_ms[n])

        self.operations = problem.operations
        self.none = self.operations + queues * microbatches
        """Stands for no task. Every list has an entry for it, so that no loop needs a check."""
        self.duration = [ms[k] for ms in times for k in self.kinds for _ in range(microbatches)]
        """How long a task keeps its rank or link."""
        self.duration += [0.0] * (self.none + 1 - self.operations)
        self.source = [self.none] * (self.none + 1)
        """The task that makes its input, on another stage or a link."""
        self.lag = [0.0] * (self.none + 1)
        """From the start of its source to the arrival of that input."""
        self.gate = [self.none] * (self.none + 1)
        """The task on its own stage that must come first: B's F, W's B, or the W that frees F."""
        self.arrivals: list[range] = []
        """Those from one stage to another, where the link has a gap in that direction."""
        self.queue: dict[int, tuple[int, bool]] = {}
        """The link and direction of each. Stages that share them wait for one another."""

        for stage, rank in enumerate(problem.placement):
            chains = [self.chain(stage, kind) for kind in self.kinds]
            for gates, tasks in pairwise(chains):
                self.gate[tasks.start : tasks.stop] = gates
            over_the_cap = chains[F][problem.max_activations[rank] :]
            for forward, freeing in zip(over_the_cap, chains[-1], strict=False):
                self.gate[forward] = freeing
        for stage, link in enumerate(links):
            self._join(stage, stage + 1, F, link)
            self._join(stage + 1, stage, B, link)

        self.sink = [self.none] * (self.none + 1)
        """The task whose source it is."""
        for task, source in enumerate(self.source):
            self.sink[source] = task
        self.sink[self.none] = self.none

    def chain(self, stage: int, kind: int) -> range:
        """One stage's operations of one kind, by microbatch."""
        first = (len(self.kinds) * stage + kind) * self.problem.microbatches
        return range(first, first + self.problem.microbatches)

    def stage_and_kind(self, task: int) -> tuple[int, int]:
        return divmod(task // self.problem.microbatches, len(self.kinds))

    def sequences(self, order: Order) -> list[list[int]]:
        """The tasks of each rank under a complete plan, and then those of each link."""
        numbered = _tasks_of(tuple(order), len(self.kinds), self.problem.microbatches)
        sequences = [list(tasks) for tasks in numbered]
        queues: dict[tuple[int, bool], list[int]] = {queue: [] for queue in self.queue.values()}
        for tasks in sequences if queues else ():
            for arrival in (self.sink[task] for task in tasks if self.sink[task] in self.queue):
                queues[self.queue[arrival]].append(arrival)
        return sequences + list(queues.values())

    def letters(self, tasks: Iterable[int], rank: int) -> str:
        written = LETTERS if W in self.kinds else ("F", "BW")
        operations = map(self.stage_and_kind, tasks)
        return spell(((stage, written[kind]) for stage, kind in operations), rank)

    def neighbours(self, sequences: Iterable[Iterable[int]]) -> tuple[list[int], list[int]]:
        """For each task, the one before it in its sequence and the one after."""
        before, after = [self.none] * (self.none + 1), [self.none] * (self.none + 1)
        for sequence in sequences:
            for first, second in pairwise(sequence):
                before[second], after[first] = first, second
        return before, after

    def durations_to_the_end(self, after: list[int]) -> list[float]:
        """The gap that follows a link's last arrival is no part of the step."""
        durations = list(self.duration)
        for arrival in self.queue:
            durations[arrival] *= after[arrival] != self.none
        return durations

    def _join(self, sender: int, receiver: int, kind: int, link: int | None) -> None:
        senders, receivers = self.chain(sender, kind), self.chain(receiver, kind)
        problem, lag = self.problem, self.duration[senders.start]
        if link is None:
            return self._feed(senders, receivers, lag)
        lag += problem.link_delay_ms[link]
        backwards = problem.placement[sender] != link
        if not (gap := problem.link_gap_ms[link][backwards]):
            return self._feed(senders, receivers, lag)

        first = self.arrivals[-1].stop if self.arrivals else self.operations
        arrivals = range(first, first + len(senders))
        self.arrivals.append(arrivals)
        self.queue |= dict.fromkeys(arrivals, (link, backwards))
        self.duration[arrivals.start : arrivals.stop] = [gap] * len(arrivals)
        self._feed(senders, arrivals, lag)
        return self._feed(arrivals, receivers, 0.0)

    def _feed(self, sources: range, tasks: range, lag: float) -> None:
        self.source[tasks.start : tasks.stop] = sources
        self.lag[tasks.start : tasks.stop] = [lag] * len(tasks)


@lru_cache(maxsize=64)  # a job's order is timed afresh at every step
def _tasks_of(order: Order, kinds: int, microbatches: int) -> tuple[tuple[int, ...], ...]:
    return tuple(
        tuple(
            (kinds * stage + kind) * microbatches + microbatch
            for stage, operation, microbatch in actions(operations, rank)
            if (kind := LETTERS.index(operation)) < kinds
        )
        for rank, operations in enumerate(order)
    )


@lru_cache(maxsize=4)
def graph_of(problem: Problem) -> Graph:
    return Graph(problem)
