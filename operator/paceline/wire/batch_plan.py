"""Divides a step's samples among data-parallel ranks of unequal speed, after Greyhound.

Samples move only within a team: slow ranks, and a few others that help them. Each rank plans for
its own team, whose members all reach the same plan. The operator forecasts with the same code.

A piece is a part of one microbatch, so none is larger than those that the job loads, and none needs
padding.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

Sizes = tuple[tuple[int, ...], ...]
"""The samples in each rank's microbatches."""
SlowRanks = tuple[tuple[int, float], ...]
"""Each with how many times as long as its peers it takes for a sample."""

MOST_TEAM_RANKS = 17
"""One slow rank and 16 helpers. They lose at most a sixteenth of a step, however slow it is."""

_PIECE_COST = 0.1
"""What a forward and backward pass cost with no samples, as a share of a whole microbatch."""
_MOST_EXTRA_ROUNDS, _GRAIN = 8, 8


class Piece(NamedTuple):
    rank: int
    """The one that loaded it."""
    microbatch: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def cut(self, size: int) -> tuple["Piece", "Piece"]:
        rank, microbatch, start, stop = self
        return Piece(rank, microbatch, start, start + size), Piece(
            rank, microbatch, start + size, stop
        )


Plan = tuple[tuple[Piece, ...], ...]
"""What each rank runs, in order."""


class Shape(NamedTuple):
    """All that a team needs to know of the rest of the job, in one step."""

    largest: int
    """The samples in the largest microbatch."""
    rounds: int
    """The most microbatches that any rank has loaded."""
    lockstep: bool
    """Whether each piece holds collectives, so that all ranks must run equally many."""


class Candidate(NamedTuple):
    plan: Plan
    """Ranks are named by their positions in the team."""
    cost: float
    """Infinite if the team cannot do it."""


class Team(NamedTuple):
    """Ranks that may trade samples. One that trades with no other is a team of its own."""

    ranks: tuple[int, ...]
    factors: tuple[float, ...]
    """How many times as long as a healthy rank each takes for a sample."""

    @property
    def slow(self) -> tuple[int, ...]:
        return tuple(rank for rank, by in zip(self.ranks, self.factors, strict=True) if by != 1)

    def candidates(self, sizes: Sizes, shape: Shape) -> tuple[Candidate, ...]:
        """The plans to choose from. In lockstep, all teams must choose the one at the same index.

        Args:
            sizes: Those of the team's ranks.
        """
        return _candidates(self.factors, sizes, shape)

    def pieces_by_rank(self, candidate: Candidate) -> dict[int, tuple[Piece, ...]]:
        """The plan, with ranks named as the job names them."""
        return {
            rank: tuple(piece._replace(rank=self.ranks[piece.rank]) for piece in pieces)
            for rank, pieces in zip(self.ranks, candidate.plan, strict=True)
        }


def form_teams(ranks: int, slow_ranks: SlowRanks) -> list[Team]:
    """The teams that have slow ranks. Its work does not grow with the job.

    A small job is one team. In a large one, each slow rank has a team of the ranks that follow it.
    In between, each next helper goes to the team that is the slowest so far.
    """
    factors = {rank: factor for rank, factor in slow_ranks if rank < ranks}
    slowest_first = sorted(factors, key=lambda rank: (-factors[rank], rank))
    count = min(len(factors), math.ceil(ranks / MOST_TEAM_RANKS))
    teams = [slowest_first[number::count] for number in range(count)]

    def speed(team: Sequence[int]) -> float:
        return sum(1 / factors.get(rank, 1.0) for rank in team) / len(team)

    def free_ranks_after(first: int) -> Iterator[int]:
        following = ((first + distance) % ranks for distance in range(1, ranks))
        return (rank for rank in following if rank not in taken)

    taken = set(factors)
    helpers = [free_ranks_after(team[0]) for team in teams]
    with_room = [(speed(team), number) for number, team in enumerate(teams)]
    heapq.heapify(with_room)
    while with_room and len(taken) < ranks:
        _, number = heapq.heappop(with_room)
        if len(team := teams[number]) < MOST_TEAM_RANKS:
            team.append(next(helpers[number]))
            taken.add(team[-1])
            heapq.heappush(with_room, (speed(team), number))
    members = (tuple(sorted(team)) for team in teams)
    return [Team(own, tuple(factors.get(rank, 1.0) for rank in own)) for own in members]


def team_of(rank: int, teams: Iterable[Team]) -> Team:
    return next((team for team in teams if rank in team.ranks), Team((rank,), (1.0,)))


def cheapest(costs: Sequence[float]) -> int:
    """The index of the first lowest cost."""
    return costs.index(min(costs))


def unbalanced(sizes: Sizes) -> Plan:
    return tuple(
        tuple(Piece(rank, index, 0, size) for index, size in enumerate(own))
        for rank, own in enumerate(sizes)
    )


@lru_cache(maxsize=16)
def plan_batch(sizes: Sizes, slow_ranks: SlowRanks, lockstep: bool) -> Plan:
    """What the teams come to between them. No rank works this out for the whole job."""
    if not slow_ranks or not all(map(all, sizes)) or not all(sizes):
        return unbalanced(sizes)
    shape = Shape(max(map(max, sizes)), max(map(len, sizes)), lockstep)
    with_slow_ranks = form_teams(len(sizes), slow_ranks)
    teams = {team_of(rank, with_slow_ranks) for rank in range(len(sizes))}
    offered = {
        team: team.candidates(tuple(sizes[rank] for rank in team.ranks), shape) for team in teams
    }
    costs = {team: [each.cost for each in candidates] for team, candidates in offered.items()}
    highest = [max(of_teams) for of_teams in zip(*costs.values(), strict=True)]

    pieces: dict[int, tuple[Piece, ...]] = {}
    for team, candidates in offered.items():
        choice = cheapest(highest if lockstep else costs[team])
        pieces |= team.pieces_by_rank(candidates[choice])
    return tuple(pieces[rank] for rank in range(len(sizes)))


def cost(plan: Plan, sizes: Sizes, slow_ranks: SlowRanks, lockstep: bool) -> float:
    """Its time, counted in samples on a healthy rank."""
    known = dict(slow_ranks)
    factors = [known.get(rank, 1.0) for rank in range(len(plan))]
    return _cost(plan, factors, max(map(max, sizes)), lockstep)


def _cost(plan: Plan, factors: Sequence[float], largest: int, lockstep: bool) -> float:
    fixed = _PIECE_COST * largest
    times = [
        [factor * (fixed + piece.size) for piece in own]
        for own, factor in zip(plan, factors, strict=True)
    ]
    return sum(map(max, zip(*times, strict=False))) if lockstep else max(map(sum, times))


@lru_cache(maxsize=16)
def _candidates(factors: tuple[float, ...], sizes: Sizes, shape: Shape) -> tuple[Candidate, ...]:
    """The first leaves the samples as they were loaded. How many there are depends on the shape."""
    own, (largest, rounds, lockstep) = unbalanced(sizes), shape
    if lockstep:
        plans = [
            _in_rounds(own, factors, [largest] * rounds + [size] * extra)
            for extra in range(1, min(rounds, _MOST_EXTRA_ROUNDS) + 1)
            for size in sorted({math.ceil(largest / parts) for parts in (1, 2, 4, 8)})
        ]
    else:
        plans = [_levelled(own, factors, max(1, largest // _GRAIN))]
    return tuple(
        Candidate(plan, _cost(plan, factors, largest, lockstep) if plan else math.inf)
        for plan in (own, *plans)
    )


def _levelled(own: Plan, factors: Sequence[float], grain: int) -> Plan:
    """Slow ranks give to whichever would end first, for as long as that lets them end sooner."""
    counts = [sum(piece.size for piece in pieces) for pieces in own]
    takers = [(counts[rank], rank) for rank, factor in enumerate(factors) if factor == 1]
    givers = [rank for rank, factor in enumerate(factors) if factor != 1]
    heapq.heapify(takers)
    while takers and givers:
        giver, taker = max(givers, key=lambda rank: counts[rank] * factors[rank]), takers[0][1]
        if counts[giver] <= grain or counts[taker] + grain >= counts[giver] * factors[giver]:
            break
        counts[giver] -= grain
        counts[taker] += grain
        heapq.heapreplace(takers, (counts[taker], taker))

    queues = [deque(pieces) for pieces in own]
    plan = [_take_samples(queue, count) for queue, count in zip(queues, counts, strict=True)]
    given = deque(piece for queue in queues for piece in queue)
    for pieces, count in zip(plan, counts, strict=True):
        pieces += _take_samples(given, count - sum(piece.size for piece in pieces))
    return tuple(map(tuple, plan))


def _in_rounds(own: Plan, factors: Sequence[float], limits: list[int]) -> Plan:
    """A round lasts as long as a healthy rank takes for its limit. Empty if that cannot be done."""
    queues, plan = [deque(pieces) for pieces in own], []
    for queue, factor in zip(queues, factors, strict=True):
        allowed = (max(1, int(limit / factor + 0.25)) for limit in limits)
        plan.append([_take_piece(queue, size) for size in allowed if queue])
    given = deque(piece for queue in queues for piece in queue)
    for round_number, limit in enumerate(limits):
        for pieces, factor in zip(plan, factors, strict=True):
            if given and factor == 1 and len(pieces) == round_number:
                pieces.append(_take_piece(given, limit))
    if given or any(sum(piece.size for piece in pieces) < len(limits) for pieces in plan):
        return ()

    for pieces in plan:
        while len(pieces) < len(limits):  # it has a round to fill
            largest = max(pieces, key=lambda piece: piece.size)
            pieces.remove(largest)
            pieces += largest.cut(min(limits[-1], largest.size // 2))
    return tuple(tuple(sorted(pieces, key=lambda piece: -piece.size)) for pieces in plan)


def _take_piece(queue: deque[Piece], most: int) -> Piece:
    if queue[0].size <= most:
        return queue.popleft()
    piece, queue[0] = queue[0].cut(most)
    return piece


def _take_samples(queue: deque[Piece], count: int) -> list[Piece]:
    pieces = []
    while queue and count > 0:
        pieces.append(piece := _take_piece(queue, count))
        count -= piece.size
    return pieces
