"""A way for one group's collectives to go, and the process group that leads a model to it."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from paceline_torch._measure.collectives import as_collective_of, timed_wait
from paceline_torch._measure.groups import Group


class Route:
    """This one leaves all to the job's own group. Others may, if all ranks choose alike.

    Each method returns what a process group's does.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self._device = group, device

    def all_reduce(self, tensor: torch.Tensor, options: Any) -> Any:
        return self.group.own.allreduce([tensor], options)

    def all_gather(self, output: torch.Tensor, part: torch.Tensor, options: Any) -> Any:
        return self.group.own._allgather_base(output, part, options)

    def reduce_scatter(self, output: torch.Tensor, whole: torch.Tensor, options: Any) -> Any:
        return self.group.own._reduce_scatter_base(output, whole, options)

    def close(self) -> None:
        """It frees what it holds, once its collectives are through."""

    def _timeout(self, options: Any) -> timedelta:
        """How long the job's own group would wait for this collective. A job may change that."""
        timeout: timedelta = options.timeout
        return timeout if timeout > timedelta(0) else self.group.timeout(self._device)

    def _diverted(self, operation: str, begin: Callable[[], Any]) -> Any:
        """It is counted and timed as one of the job's own group."""
        self.group.diverted += 1
        return as_collective_of(self.group, operation, begin)


class StandIn(dist.ProcessGroup):
    """It has the methods that DDP's reducer and FSDP2 call, under their old and new names."""

    def __init__(self, route: Route) -> None:
        self.stands_in_for, self._route = route.group.own, route
        super().__init__(route.group.position, route.group.ranks)  # type: ignore[call-arg]

    def __eq__(self, other: object) -> bool:
        """torch's tables then answer for the job's group, as they must when torch logs an error."""
        return other is self or other is self.stands_in_for

    def __hash__(self) -> int:
        return hash(self.stands_in_for)

    def allreduce(self, tensors: list[torch.Tensor], options: Any) -> Any:  # type: ignore[override]
        (tensor,) = tensors
        if not tensor.is_floating_point():
            # DDP's map of the weights in use. A rank that has joined sends it by the job's group.
            return self.stands_in_for.allreduce(tensors, options)
        return self._route.all_reduce(tensor, options)

    def all_gather_single(self, output: torch.Tensor, part: torch.Tensor, options: Any) -> Any:  # type: ignore[override]
        return self._route.all_gather(output, part, options)

    def reduce_scatter_single(self, output: torch.Tensor, whole: torch.Tensor, options: Any) -> Any:
        return self._route.reduce_scatter(output, whole, options)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # type: ignore[assignment]

    def broadcast(self, *arguments: Any) -> Any:
        return self.stands_in_for.broadcast(*arguments)

    def getBackendName(self) -> str:
        return str(self.stands_in_for.name())


class FutureWork(dist.Work):
    def __init__(self, future: Future[torch.Tensor], group: Group, operation: str) -> None:
        super().__init__()
        # An error that Python has set on a future is only a value to C++, until it is raised.
        self._future = future.then(lambda done: done.value())
        self._group, self._operation = group, operation

    def wait(self, timeout: object = None) -> bool:
        timed_wait(self._future.wait, self._operation, self._group)
        return True

    def get_future(self) -> Future[torch.Tensor]:
        return self._future
