"""How the ranks lie on nodes, and the CPU groups over which they agree on each bucket."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from paceline_torch._c10d import interrupt_gloo, new_gloo_group

_FAN_IN = 4


class Groups:
    """A node's first rank leads it. Only leaders speak to the aggregators."""

    def __init__(self, nodes: Sequence[Sequence[int]], store: Store, timeout: timedelta) -> None:
        """A collective call. `nodes` has all of the job's ranks."""

        def group(name: str, ranks: Sequence[int]) -> Any:
            return new_gloo_group(PrefixStore(name, store), ranks, timeout)

        leaders, own = [ranks[0] for ranks in nodes], dist.get_rank()
        beside = next(ranks for ranks in nodes if own in ranks)
        self.nodes, self.seat = len(nodes), leaders.index(own) if own in leaders else None
        self._timeout = timeout
        self._leaders = group("leaders", leaders)
        self._local = group(f"node-{beside[0]}", beside) if len(beside) > 1 else None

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
        """Up a tree and down again. For so few bytes, a ring would be all latency."""
        assert self.seat is not None, "only leaders take part"
        group, first = self._leaders, self.seat * _FAN_IN + 1
        children = range(first, min(first + _FAN_IN, self.nodes))
        theirs = [torch.empty_like(tensor) for _ in children]
        arrivals = [group.recv([part], c, 0) for part, c in zip(theirs, children, strict=True)]
        for part, arrival in zip(theirs, arrivals, strict=True):
            arrival.wait(self._timeout)
            torch.maximum(tensor, part, out=tensor)
        if self.seat:
            parent, greatest = (self.seat - 1) // _FAN_IN, torch.empty_like(tensor)
            for work in group.recv([greatest], parent, 0), group.send([tensor], parent, 0):
                work.wait(self._timeout)
            tensor.copy_(greatest)
        for departure in [group.send([tensor], child, 0) for child in children]:
            departure.wait(self._timeout)

    def all_say(self, own: bool) -> bool:
        objections = torch.tensor([0 if own else 1], device="cpu")
        self.sum_on_ring(objections)
        return not objections.item()

    def sum_on_ring(self, tensor: torch.Tensor) -> None:
        self.sum_on_leader(tensor)
        if self._leaders:
            self._leaders.allreduce([tensor]).wait()
        self.copy_from_leader(tensor)
