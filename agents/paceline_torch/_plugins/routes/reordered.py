"""The job's own kind of transport, with the ring in another order."""

from collections.abc import Sequence
from typing import Any

import torch

from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes.route import Route


class Reordered(Route):
    def __init__(self, group: Group, order: Sequence[int], backend: Any) -> None:
        """`order` has the global ranks of `backend`, which is this route's to free."""
        super().__init__(group)
        members = group.members
        self._backend, self._positions = backend, [members.index(rank) for rank in order]

    def all_reduce(self, tensor: torch.Tensor, options: Any) -> Any:
        return self._diverted("all_reduce", lambda: self._backend.allreduce([tensor], options))

    def all_gather(self, output: torch.Tensor, part: torch.Tensor, options: Any) -> Any:
        parts, own = [self._in_order(output)], [part.view(-1)]
        return self._diverted("all_gather", lambda: self._backend.allgather(parts, own, options))

    def reduce_scatter(self, output: torch.Tensor, whole: torch.Tensor, options: Any) -> Any:
        arguments = output.view(-1), torch.cat(self._in_order(whole)), options
        return self._diverted(
            "reduce_scatter", lambda: self._backend._reduce_scatter_base(*arguments)
        )

    def close(self) -> None:
        free(self._backend)
        del self._backend

    def _in_order(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = tensor.view(len(self._positions), -1)
        return [parts[position] for position in self._positions]


def free(backend: Any) -> None:
    """gloo's connections go with its last reference. NCCL's communicator must be ended."""
    if backend.name() == "nccl":
        (getattr(backend, "shutdown", None) or backend._shutdown)()
