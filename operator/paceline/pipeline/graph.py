"""A step as a graph of numbered tasks: the one place that holds the model's rules.

A task is an operation, or an arrival over a link that has a gap. Each waits for its input, and for
the task before it on its stage or link. Flat lists keep the planner's inner loops quick.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import count, pairwise

from paceline.pipeline.model import Operation, Order, Problem

LETTERS = "".join(Operation)
F, B, W = range(len(LETTERS))


class Graph:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        microbatches = problem.microbatches
        kinds = zip(problem.forward_ms, problem.backward_ms, problem.weight_ms, strict=True)
        queues = sum(bool(gap) for gaps in problem.link_gap_ms for gap in gaps)

        self.none = problem.operations + queues * microbatches
        """Stands for no task. Every list has an entry for it, so that no loop needs a check."""
        self.duration = [ms for stage in kinds for ms in stage for _ in range(microbatches)]
        """How long a task keeps its stage or link."""
        self.duration += [0.0] * (self.none + 1 - problem.operations)
        self.source = [self.none] * (self.none + 1)
        """The task that makes its input, on another stage or a link."""
        self.lag = [0.0] * (self.none + 1)
        """From the start of its source to the arrival of that input."""
        self.gate = [self.none] * (self.none + 1)
        """The task on its own stage that must come first: B's F, W's B, or the W that frees F."""
        self.arrivals: list[range] = []
        """The arrivals over each direction of a link that has a gap."""

        for stage, cap in enumerate(problem.max_activations):
            forwards, backwards, weights = (self.chain(stage, kind) for kind in (F, B, W))
            for tasks, gates in (backwards, forwards), (weights, backwards):
                self.gate[tasks.start : tasks.stop] = gates
            for forward, weight in zip(forwards[cap:], weights, strict=False):
                self.gate[forward] = weight
        for link, (delay, gaps) in enumerate(
            zip(problem.link_delay_ms, problem.link_gap_ms, strict=True)
        ):
            self._join(self.chain(link, F), self.chain(link + 1, F), delay, gaps.activations)
            self._join(self.chain(link + 1, B), self.chain(link, B), delay, gaps.gradients)

        self.sink = [self.none] * (self.none + 1)
        """The task whose source it is."""
        for task, source in enumerate(self.source):
            self.sink[source] = task
        self.sink[self.none] = self.none

    def chain(self, stage: int, kind: int) -> range:
        """One stage's operations of one kind, by microbatch."""
        first = (len(LETTERS) * stage + kind) * self.problem.microbatches
        return range(first, first + self.problem.microbatches)

    def sequences(self, order: Order) -> list[list[int]]:
        """The tasks of each stage under a complete plan, and then those of each link."""
        sequences = []
        for stage, letters in enumerate(order):
            chains = {LETTERS[kind]: count(self.chain(stage, kind).start) for kind in (F, B, W)}
            sequences.append([next(chains[letter]) for letter in letters])
        return sequences + [list(arrivals) for arrivals in self.arrivals]

    def letters(self, tasks: Iterable[int]) -> str:
        microbatches = self.problem.microbatches
        return "".join(LETTERS[task // microbatches % len(LETTERS)] for task in tasks)

    def neighbours(self, sequences: Iterable[Iterable[int]]) -> tuple[list[int], list[int]]:
        """For each task, the one before it in its sequence and the one after."""
        before, after = [self.none] * (self.none + 1), [self.none] * (self.none + 1)
        for sequence in sequences:
            for first, second in pairwise(sequence):
                before[second], after[first] = first, second
        return before, after

    def _join(self, senders: range, receivers: range, delay: float, gap: float) -> None:
        lag = self.duration[senders.start] + delay
        if gap:
            first = self.arrivals[-1].stop if self.arrivals else self.problem.operations
            arrivals = range(first, first + len(senders))
            self.arrivals.append(arrivals)
            self.duration[arrivals.start : arrivals.stop - 1] = [gap] * (len(arrivals) - 1)
            self._feed(senders, arrivals, lag)
            self._feed(arrivals, receivers, 0.0)
        else:
            self._feed(senders, receivers, lag)

    def _feed(self, sources: range, tasks: range, lag: float) -> None:
        self.source[tasks.start : tasks.stop] = sources
        self.lag[tasks.start : tasks.stop] = [lag] * len(tasks)


@lru_cache(maxsize=4)
def graph_of(problem: Problem) -> Graph:
    return Graph(problem)
