"""What the ranks send one another in a rebalanced step, over a CPU group of Paceline's own.

A rank is connected to its neighbours in a tree over the job, and to the ranks that it may trade
samples with. So what it sends and plans in a step is the same in a job of any size.
"""

import io
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from paceline.wire.batch_plan import Piece, Shape, Sizes, Team, cheapest
from paceline_torch._c10d import new_gloo_group
from paceline_torch._tree import Tree

_LENGTH_TAG, _DATA_TAG, _SIZES_TAG = 0, 1, 2


class Offer(NamedTuple):
    """What one rank has loaded."""

    structure: int
    lockstep: bool
    sizes: tuple[int, ...]
    """Empty if it must run them as they are."""


def peers_of(rank: int, ranks: int, team: Team) -> set[int]:
    """The ranks that this one talks to. Only slow ranks give samples away."""
    traders = team.ranks if rank in team.slow else team.slow
    return Tree(rank, ranks).neighbours.union(traders) - {rank}


class Exchange:
    def __init__(self, store: Store, team: Team, timeout: timedelta) -> None:
        """A collective call. It serves for as long as every team has the same ranks."""
        self._rank, ranks = dist.get_rank(), dist.get_world_size()
        self._tree = Tree(self._rank, ranks)
        peers = peers_of(self._rank, ranks, team)
        self._group = new_gloo_group(store, range(ranks), timeout, peers)
        self.timeout = timeout
        """How long it waits for a peer. The job may change its own group's at any time."""
        self.deals = 0
        """How often the ranks have planned a step."""

    def close(self) -> None:
        """The job may keep a deal, and with it this object, for longer than its own group."""
        self._group = None

    def plan(self, offer: Offer, team: Team) -> dict[int, tuple[Piece, ...]] | None:
        """What each rank of the team runs. All of the job's ranks call it.

        It is None, on all of them, if any rank's samples cannot be moved in this step.
        """
        shape = self._shape(offer)
        self.deals += 1
        if not shape:
            return None
        candidates = team.candidates(self._sizes_of(team, offer.sizes, shape), shape)
        costs = [candidate.cost for candidate in candidates]
        if shape.lockstep:
            costs = self._greatest(costs)
        return team.pieces_by_rank(candidates[cheapest(costs)])

    def swap(self, outgoing: Mapping[int, object], senders: Sequence[int]) -> dict[int, Any]:
        """Tensors and numbers, in lists. Both arguments and the result go by rank."""
        group, sending = self._group, list[dist.Work]()
        for rank, value in outgoing.items():
            torch.save(value, buffer := io.BytesIO())
            data = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
            length = torch.tensor([len(data)], device="cpu")
            sending += group.send([length], rank, _LENGTH_TAG), group.send([data], rank, _DATA_TAG)
        received = {}
        for rank in senders:
            length = torch.tensor([0], device="cpu")
            group.recv([length], rank, _LENGTH_TAG).wait(self.timeout)
            incoming = bytearray(int(length))
            data = torch.frombuffer(incoming, dtype=torch.uint8)
            group.recv([data], rank, _DATA_TAG).wait(self.timeout)
            received[rank] = torch.load(io.BytesIO(incoming), "cpu", weights_only=True)
        self._await(sending)
        return received

    def _shape(self, offer: Offer) -> Shape | None:
        """None unless all ranks offer samples, of one structure."""
        own = {
            "is_refused": not offer.sizes,
            "highest_structure": offer.structure,
            "minus_lowest_structure": -offer.structure,
            "largest": max(offer.sizes, default=0),
            "rounds": len(offer.sizes),
            "lockstep": offer.lockstep,
        }
        job = dict(zip(own, self._greatest(list(own.values())), strict=True))
        if job["is_refused"] or job["highest_structure"] != -job["minus_lowest_structure"]:
            return None
        return Shape(int(job["largest"]), int(job["rounds"]), bool(job["lockstep"]))

    def _greatest(self, numbers: Sequence[float]) -> list[float]:
        """For each of these numbers, the greatest that any rank has in its place."""
        tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        self._tree.take_greatest(self._group, tensor, self.timeout)
        return tensor.tolist()

    def _sizes_of(self, team: Team, own: tuple[int, ...], shape: Shape) -> Sizes:
        """The sizes of each of the team's ranks. Its first slow rank collects them for all."""
        if len(team.ranks) == 1:
            return (own,)
        group, collector = self._group, team.slow[0]
        table = torch.zeros(len(team.ranks), shape.rounds, dtype=torch.int64, device="cpu")
        rows = dict(zip(team.ranks, table, strict=True))
        own_row = rows.pop(self._rank)
        own_row[: len(own)] = torch.tensor(own, device="cpu")
        if self._rank == collector:
            self._await([group.recv([row], rank, _SIZES_TAG) for rank, row in rows.items()])
            self._await([group.send([table], rank, _SIZES_TAG) for rank in rows])
        else:
            self._await([group.send([own_row], collector, _SIZES_TAG)])
            self._await([group.recv([table], collector, _SIZES_TAG)])
        return tuple(tuple(filter(None, padded)) for padded in table.tolist())

    def _await(self, transfers: Sequence[dist.Work]) -> None:
        for transfer in transfers:
            transfer.wait(self.timeout)
