"""How the ranks lie on nodes, and the CPU groups over which they agree on each bucket."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from paceline_torch._c10d import interrupt_gloo, new_gloo_group, ring_neighbours
from paceline_torch._tree import Tree


def peers_of_leader(leaders: Sequence[int], rank: int) -> set[int]:
    """The other leaders that it talks to: its neighbours in their ring and in their tree."""
    tree = Tree(leaders.index(rank), len(leaders))
    return ring_neighbours(leaders, rank) | {leaders[seat] for seat in tree.neighbours}


class Groups:
    """A node's first rank leads it. Only leaders speak to the aggregators."""

    def __init__(self, nodes: Sequence[Sequence[int]], store: Store, timeout: timedelta) -> None:
        """A collective call. `nodes` has all of the job's ranks."""
        leaders, own = [ranks[0] for ranks in nodes], dist.get_rank()
        beside = next(ranks for ranks in nodes if own in ranks)
        self.nodes, self.seat = len(nodes), leaders.index(own) if own in leaders else None
        self._timeout = timeout
        self._leaders: Any = None
        self._local: Any = None
        if self.seat is not None:
            peers = peers_of_leader(leaders, own)
            self._leaders = new_gloo_group(PrefixStore("leaders", store), leaders, timeout, peers)
        if len(beside) > 1:
            self._local = new_gloo_group(PrefixStore(f"node-{beside[0]}", store), beside, timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        for group in filter(None, (self._leaders, self._local)):
            group._set_default_timeout(timeout)

    def interrupt(self) -> None:
        for group in filter(None, (self._leaders, self._local)):
            interrupt_gloo(group)

    def close(self) -> None:
        """Frees the groups, even if the traceback of an error keeps this object."""
        self._leaders = self._local = None

    def sum_on_leader(self, tensor: torch.Tensor) -> None:
        if self._local:
            self._local.reduce(tensor, 0).wait()

    def copy_from_leader(self, tensor: torch.Tensor) -> None:
        if self._local:
            self._local.broadcast(tensor, 0).wait()

    def greatest_of_leaders(self, tensor: torch.Tensor) -> None:
        assert self.seat is not None, "only leaders take part"
        Tree(self.seat, self.nodes).take_greatest(self._leaders, tensor, self._timeout)

    def all_say(self, own: bool) -> bool:
        objections = torch.tensor([0 if own else 1], device="cpu")
        self.sum_on_ring(objections)
        return not objections.item()

    def sum_on_ring(self, tensor: torch.Tensor) -> None:
        self.sum_on_leader(tensor)
        if self._leaders:
            self._leaders.allreduce([tensor]).wait()
        self.copy_from_leader(tensor)
