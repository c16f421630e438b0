"""Divides a step's samples among data-parallel ranks of unequal speed, after Greyhound.

Every rank works out the same plan from the same sizes, and the operator forecasts with it. A piece
is a part of one microbatch, so none is larger than those that the job loads, and none needs
padding.
"""

import heapq
from collections import deque
from functools import lru_cache
from typing import NamedTuple

Sizes = tuple[tuple[int, ...], ...]
"""The samples in each rank's microbatches."""
SlowRanks = tuple[tuple[int, float], ...]
"""Each with how many times as long as its peers it takes for a sample."""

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


def unbalanced(sizes: Sizes) -> Plan:
    return tuple(
        tuple(Piece(rank, index, 0, size) for index, size in enumerate(own))
        for rank, own in enumerate(sizes)
    )


@lru_cache(maxsize=16)
def plan_batch(sizes: Sizes, slow_ranks: SlowRanks, lockstep: bool) -> Plan:
    """In `lockstep`, each piece holds collectives, so all ranks must run equally many."""
    own = unbalanced(sizes)
    if not slow_ranks or not all(map(all, sizes)) or not all(sizes):
        return own
    factors, largest = _factors(len(sizes), slow_ranks), max(map(max, sizes))
    if not lockstep:
        plans = [_levelled(own, factors, max(1, largest // _GRAIN))]
    else:
        rounds = max(map(len, sizes))
        plans = [
            _in_rounds(own, factors, [largest] * rounds + [size] * extra)
            for extra in range(1, min(rounds, _MOST_EXTRA_ROUNDS) + 1)
            for size in sorted({-(-largest // parts) for parts in (1, 2, 4, 8)})
        ]
    return min((own, *filter(None, plans)), key=lambda p: cost(p, sizes, slow_ranks, lockstep))


def cost(plan: Plan, sizes: Sizes, slow_ranks: SlowRanks, lockstep: bool) -> float:
    """Its time, counted in samples on a healthy rank."""
    fixed = _PIECE_COST * max(map(max, sizes))
    times = [
        [factor * (fixed + piece.size) for piece in own]
        for own, factor in zip(plan, _factors(len(plan), slow_ranks), strict=True)
    ]
    return sum(map(max, zip(*times, strict=False))) if lockstep else max(map(sum, times))


def _factors(ranks: int, slow_ranks: SlowRanks) -> list[float]:
    known = dict(slow_ranks)
    return [known.get(rank, 1.0) for rank in range(ranks)]


def _levelled(own: Plan, factors: list[float], grain: int) -> Plan:
    """Slow ranks give to whichever would end first, for as long as that lets them end sooner."""
    counts = [sum(piece.size for piece in pieces) for pieces in own]
    takers = [(counts[rank], rank) for rank, factor in enumerate(factors) if factor == 1]
    givers = [rank for rank, factor in enumerate(factors) if factor != 1]
    heapq.heapify(takers)
    while takers:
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


def _in_rounds(own: Plan, factors: list[float], limits: list[int]) -> Plan:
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
