"""The job's own kind of transport, with the ring in another order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._distributed_c10d import Store

from paceline_torch._c10d import interrupt_gloo, new_gloo_group, new_nccl_group
from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes import communicator
from paceline_torch._plugins.routes.route import Route


class Reordered(Route):
    def __init__(
        self, group: Group, order: Sequence[int], device: torch.device, store: Store
    ) -> None:
        """All of the group's ranks connect at once. `order` has their global ranks."""
        super().__init__(group, device)
        members = group.members
        self._positions = [members.index(rank) for rank in order]
        new_group = new_nccl_group if group.backend(device) == "nccl" else new_gloo_group
        self._backend, self._store = new_group(store, order, group.timeout(device)), store

    def start(self) -> None:
        if self._backend.name() == "nccl":
            timeout = self.group.timeout(self.device)
            communicator.start(self._backend, self.device, self._store, timeout)

    def all_reduce(self, tensor: torch.Tensor, options: Any) -> Any:
        return self._begin("all_reduce", self._backend.allreduce, [tensor], options=options)

    def all_gather(self, output: torch.Tensor, part: torch.Tensor, options: Any) -> Any:
        parts, own = [self._in_order(output)], [part.view(-1)]
        return self._begin("all_gather", self._backend.allgather, parts, own, options=options)

    def reduce_scatter(self, output: torch.Tensor, whole: torch.Tensor, options: Any) -> Any:
        method, reordered = self._backend._reduce_scatter_base, torch.cat(self._in_order(whole))
        return self._begin("reduce_scatter", method, output.view(-1), reordered, options=options)

    def interrupt(self) -> None:
        interrupt_gloo(self._backend)

    def close(self) -> None:
        communicator.free(self._backend)
        del self._backend, self._store

    def _begin(
        self, operation: str, method: Callable[..., Any], *tensors: Any, options: Any
    ) -> Any:
        self._backend._set_default_timeout(self._timeout(options))
        return self._diverted(operation, lambda: method(*tensors, options))

    def _in_order(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = tensor.view(len(self._positions), -1)
        return [parts[position] for position in self._positions]
