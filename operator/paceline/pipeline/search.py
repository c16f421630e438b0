"""Improves a plan by tabu search, in the manner usual for job shops.

Only a change on the critical path can shorten a step. That path runs through blocks: operations
that one rank runs back to back. A move carries one operation towards either end of its block.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from paceline.pipeline.evaluator import Run
from paceline.pipeline.graph import F
from paceline.pipeline.model import Order

TOLERANCE_MS = 1e-7

_TENURE = 8
_MOVES_WITHOUT_GAIN = 250


class Improved(NamedTuple):
    order: Order | None
    """None if nothing quicker was found."""
    moves: int


class _Transition(NamedTuple):
    """Two adjacent runs of a rank's tasks change places."""

    early: list[int]
    late: list[int]


def improve(start: Run, goal_ms: float, most_moves: int) -> Improved:
    """Search until the goal is met, the moves are spent, or they no longer lead anywhere."""
    dice, plan = _Dice(most_moves), _MutablePlan(start)
    best_ms, best, gained_at = plan.makespan, None, 0
    # A pair that a move has put in this order stays so until then, or the search would circle.
    fixed_until: dict[tuple[int, int], int] = {}

    def rank(move: _Transition) -> tuple[bool, float, int]:
        estimate = plan.estimate(move)
        tabu = estimate > best_ms - TOLERANCE_MS and any(
            fixed_until.get(pair, 0) > made for pair in product(*move)
        )
        return tabu, 0.0 if tabu else estimate, dice.roll(1024)

    for made in range(1, most_moves + 1):
        moves = [move for block in plan.critical_blocks(dice) for move in plan.moves(block)]
        if not moves or best_ms < goal_ms + TOLERANCE_MS or made > gained_at + _MOVES_WITHOUT_GAIN:
            return Improved(best, made)
        move = min(moves, key=rank)
        plan.apply(move)
        expiry = made + _TENURE + dice.roll(_TENURE)
        fixed_until.update(dict.fromkeys(product(move.late, move.early), expiry))
        if plan.makespan < best_ms - TOLERANCE_MS:
            best_ms, best, gained_at = plan.makespan, plan.order(), made
    return Improved(best, most_moves)


class _Dice:
    """A congruential generator, so that every Python version makes the same plan."""

    def __init__(self, seed: int) -> None:
        self._state = seed

    def roll(self, sides: int) -> int:
        self._state = (self._state * 6364136223846793005 + 1442695040888963407) % 2**64
        return (self._state >> 33) % sides


class _MutablePlan:
    """Keeps each task's head (its start) and tail (from its start to the step's end) up to date."""

    def __init__(self, start: Run) -> None:
        self._graph = graph = start.graph
        self._before, self._after = graph.neighbours(start.sequences)
        self._duration = graph.durations_to_the_end(self._after)
        self._sink_lag = [graph.lag[sink] for sink in graph.sink]
        self._head, self._tail = list(start.start), [0.0] * (graph.none + 1)
        # In order of time, a move disturbs only a short stretch of this list.
        self._causal = sorted(start.causal, key=self._head.__getitem__)
        self._place = {task: place for place, task in enumerate(self._causal)}
        self._retime(0, graph.none - 1)
        self._gain, self._room = [0] * (graph.none + 1), [0] * (graph.none + 1)
        """What each operation adds to its rank's activations, and the room that is left after."""
        for tasks, cap in zip(start.sequences, graph.problem.max_activations, strict=False):
            for task in tasks:
                _, kind = graph.stage_and_kind(task)
                self._gain[task] = (kind == F) - (kind == graph.kinds[-1])
                self._room[task] = cap = cap - self._gain[task]

    @property
    def makespan(self) -> float:
        return self._tail[self._causal[0]]

    def order(self) -> Order:
        graph = self._graph

        def tasks_from(task: int) -> Iterator[int]:
            while task != graph.none:
                yield task
                task = self._after[task]

        ranks = range(graph.problem.ranks)
        return tuple(graph.letters(tasks_from(graph.chain(r, F).start), r) for r in ranks)

    def critical_blocks(self, dice: _Dice) -> Iterator[list[int]]:
        """Along one critical path. Where there are several, the dice choose."""
        graph, tail, after = self._graph, self._tail, self._after
        task, block = self._causal[0], []
        while task != graph.none:
            block.append(task)
            sink = graph.sink[task]
            lead = self._duration[task] + tail[after[task]] - self._sink_lag[task] - tail[sink]
            if sink == graph.none or lead > TOLERANCE_MS or (lead > -TOLERANCE_MS and dice.roll(2)):
                task = after[task]
            else:
                yield block
                task, block = sink, []
        yield block

    def moves(self, block: list[int]) -> Iterator[_Transition]:
        """Each kind's first task as far forward as is safe, and its last as far back."""
        if block[0] in self._graph.queue:
            return  # a link carries transfers in the order in which they were sent
        microbatches = self._graph.problem.microbatches
        by_kind = [(task // microbatches, index) for index, task in enumerate(block)]
        for index in dict(reversed(by_kind)).values():
            task, to = block[index], index
            while to and self._may_advance(task, block[to - 1]):
                to -= 1
            if to < index:
                yield _Transition(block[to:index], [task])
        for index in dict(by_kind).values():
            task, to = block[index], index + 1
            while to < len(block) and self._may_retreat(task, block[to]):
                to += 1
            if to > index + 1:
                yield _Transition([task], block[index + 1 : to])

    def estimate(self, move: _Transition) -> float:
        """The longest path through the moved tasks, if nothing else were to shift."""
        graph, head, tail = self._graph, self._head, self._tail
        previous = self._before[move.early[0]]
        now, longest = head[previous] + self._duration[previous], 0.0
        for task in move.late + move.early:
            now = max(now, head[graph.source[task]] + graph.lag[task])
            longest = max(longest, now + self._sink_lag[task] + tail[graph.sink[task]])
            now += self._duration[task]
        return max(longest, now + tail[self._after[move.late[-1]]])

    def apply(self, move: _Transition) -> None:
        (early, late), before, after = move, self._before, self._after
        previous, following = before[early[0]], after[late[-1]]
        for first, second in (previous, late[0]), (late[-1], early[0]), (early[-1], following):
            after[first], before[second] = second, first
        room = self._room[early[0]] + self._gain[early[0]]
        for task in late + early:
            self._room[task] = room = room - self._gain[task]

        low, high = self._place[early[0]], self._place[late[-1]]
        ahead, behind = [], {early[0]: None}
        for task in self._causal[low + 1 : high + 1]:
            if before[task] in behind or self._graph.source[task] in behind:
                behind[task] = None
            else:
                ahead.append(task)
        self._causal[low : high + 1] = stretch = [*ahead, *behind]
        self._place.update(zip(stretch, range(low, high + 1), strict=True))
        self._retime(low, high)

    def _may_advance(self, task: int, past: int) -> bool:
        """An input begun before the other task ends cannot depend on it, so this is no deadlock."""
        graph, head = self._graph, self._head
        source = graph.source[task]
        independent = source == graph.none or head[source] < head[past] + self._duration[past]
        fits = min(self._room[past], self._room[past] + self._gain[past]) >= self._gain[task]
        return independent and fits and self._may_swap(past, task)

    def _may_retreat(self, task: int, past: int) -> bool:
        """The same, with time reversed."""
        graph, tail = self._graph, self._tail
        sink = graph.sink[task]
        fits = self._room[past] + self._gain[task] >= 0
        independent = sink == graph.none or tail[sink] < tail[past]
        return independent and fits and self._may_swap(task, past)

    def _may_swap(self, first: int, second: int) -> bool:
        """Not if one needs the other, or if they would then leave a link's queue out of order."""
        graph = self._graph
        if first in (graph.gate[second], graph.source[second]):
            return False
        queue = graph.queue.get(graph.sink[first])
        return not queue or queue != graph.queue.get(graph.sink[second])

    def _retime(self, low: int, high: int) -> None:
        """Most of the planner's time goes here, so it does without calls to max()."""
        graph, head, tail = self._graph, self._head, self._tail
        before, after, duration = self._before, self._after, self._duration
        source, lag, sink, sink_lag = graph.source, graph.lag, graph.sink, self._sink_lag
        for task in self._causal[low:]:
            previous = before[task]
            free, fed = head[previous] + duration[previous], head[source[task]] + lag[task]
            head[task] = free if free > fed else fed
        for task in self._causal[high::-1]:
            kept, sent = duration[task] + tail[after[task]], sink_lag[task] + tail[sink[task]]
            tail[task] = kept if kept > sent else sent
