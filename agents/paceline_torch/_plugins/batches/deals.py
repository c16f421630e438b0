"""Which samples a rank runs in one call of `balanced()`, and how it comes by other ranks'."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from paceline.wire.batch_plan import Piece
from paceline_torch._measure.collectives import timed_wait
from paceline_torch._plugins.batches import samples
from paceline_torch._plugins.batches.exchange import Exchange

Weigh = Callable[[Any], Any]
"""Gives a microbatch, or a part of one, its weight."""


class Share(NamedTuple):
    """A microbatch, or a part of one, for this rank to run."""

    batch: Any
    weight: Any
    rank: int
    """The rank that loaded it."""
    size: int


@dataclass
class Deal:
    """What this rank runs, if no sample moves."""

    shares: list[Share]

    @classmethod
    def unmoved(cls, microbatches: Sequence[Any], weigh: Weigh, sizes: Sequence[int]) -> "Deal":
        pairs = zip(microbatches, sizes or [1] * len(microbatches), strict=True)
        return cls([Share(batch, weigh(batch), 0, size) for batch, size in pairs])

    def own_total(self, values: Sequence[Any]) -> Any:
        """The sum of the shares' values over what this rank has loaded, wherever that was run."""
        return sum(values)

    def again(self, microbatches: Sequence[Any], weigh: Weigh, sizes: Sequence[int]) -> "Deal":
        """For a rank that tries its step again, while the others wait in theirs."""
        return Deal.unmoved(microbatches, weigh, sizes)


@dataclass
class MovedDeal(Deal):
    """What this rank runs under a plan."""

    exchange: Exchange
    rank: int
    pieces: Sequence[Piece]
    """One for each share."""
    loaded: Sequence[Any]
    sizes: Sequence[int]
    receivers: Sequence[int] = field(default_factory=list)
    """The ranks that run some of this one's samples."""

    @classmethod
    def by_plan(
        cls,
        plan: Mapping[int, Sequence[Piece]],
        exchange: Exchange,
        rank: int,
        microbatches: Sequence[Any],
        weigh: Weigh,
        sizes: Sequence[int],
    ) -> "MovedDeal":
        """The samples travel. All ranks of a team call it, with the team's plan."""
        deal = cls([], exchange, rank, plan[rank], microbatches, sizes)

        def packed(piece: Piece) -> list[object]:
            batch = deal._own_rows(piece)
            # A copy, since a slice is saved with all of the tensor that it views.
            return [weigh(batch), [t.to("cpu", copy=True) for t in samples.tensors_of(batch)]]

        outgoing = defaultdict(list)
        for receiver, pieces in plan.items():
            for piece in pieces:
                if piece.rank == rank != receiver:
                    outgoing[receiver].append(packed(piece))
        senders = sorted({piece.rank for piece in deal.pieces} - {rank})
        received = timed_wait(lambda: exchange.swap(outgoing, senders), "rebalancing")

        deal.receivers = list(outgoing)
        for piece in deal.pieces:
            if piece.rank == rank:
                deal.shares.append(deal._own_share(piece, weigh))
            else:
                weight, tensors = received[piece.rank].pop(0)
                batch = samples.shaped_like(microbatches[0], tensors)
                deal.shares.append(Share(batch, weight, piece.rank, piece.size))
        return deal

    def own_total(self, values: Sequence[Any]) -> Any:
        by_rank = defaultdict(list)
        for share, value in zip(self.shares, values, strict=True):
            by_rank[share.rank].append(value)
        total = sum(by_rank.pop(self.rank))
        if not (by_rank or self.receivers):
            return total
        theirs = {rank: float(sum(own)) for rank, own in by_rank.items()}
        returned = timed_wait(lambda: self.exchange.swap(theirs, self.receivers), "rebalancing")
        return total + sum(returned.values())

    def again(self, microbatches: Sequence[Any], weigh: Weigh, sizes: Sequence[int]) -> Deal:
        """It keeps what it was given, and cannot take back what it has given away."""
        if tuple(sizes) != tuple(self.sizes) or (self.receivers and not self._has(microbatches)):
            raise RuntimeError(
                "this rank alone has begun its step again with other samples, while Paceline "
                "has the other ranks run a share of the first ones. Skip the step on all ranks, "
                "or try it again with the same samples"
            )
        deal = replace(self, loaded=microbatches)
        deal.shares = [
            deal._own_share(piece, weigh) if piece.rank == self.rank else share
            for piece, share in zip(self.pieces, self.shares, strict=True)
        ]
        return deal

    def _has(self, microbatches: Sequence[Any]) -> bool:
        old, new = samples.tensors_of(list(self.loaded)), samples.tensors_of(list(microbatches))
        return len(old) == len(new) and all(map(torch.equal, old, new))

    def _own_share(self, piece: Piece, weigh: Weigh) -> Share:
        batch = self._own_rows(piece)
        return Share(batch, weigh(batch), self.rank, piece.size)

    def _own_rows(self, piece: Piece) -> Any:
        batch = self.loaded[piece.microbatch]
        is_whole = piece.size == self.sizes[piece.microbatch]
        return batch if is_whole else samples.rows_of(batch, piece.start, piece.stop)
