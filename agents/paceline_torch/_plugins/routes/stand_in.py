"""The process group that a model is given in place of its own, and that leads to a route."""

from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from paceline_torch._measure.ddp import hooked_models
from paceline_torch._measure.timing import capturing
from paceline_torch._plugins.routes.determinism import ExitVote
from paceline_torch._plugins.routes.route import FutureWork, Route


class StandIn(dist.ProcessGroup):
    """It has the methods that DDP's reducer and FSDP2 call, under their old and new names."""

    def __init__(self, route: Route, exit_vote: ExitVote) -> None:
        self.stands_in_for = route.group.own
        self.ddp_models = WeakSet[DistributedDataParallel]()
        self._route, self._own_way = route, Route(route.group, route.device)
        self.exit_vote: ExitVote | None = exit_vote
        """None once it has retired."""
        super().__init__(route.group.position, route.group.ranks)  # type: ignore[call-arg]

    def __eq__(self, other: object) -> bool:
        """torch's tables then answer for the job's group, as they must when torch logs an error."""
        return other is self or other is self.stands_in_for

    def __hash__(self) -> int:
        return hash(self.stands_in_for)

    def retire(self) -> None:
        """Lets go of the route. Whoever still calls is served by the job's own group."""
        self._route, self.exit_vote = self._own_way, None

    def allreduce(self, tensors: list[torch.Tensor], options: Any) -> Any:  # type: ignore[override]
        (tensor,) = tensors
        if self._needs_own_group(tensor):
            return self._own_way.all_reduce(tensor, options)
        work = self._way().all_reduce(tensor, options)
        if isinstance(work, FutureWork):
            work.wait_before_reducer()
        return work

    def all_gather_single(self, output: torch.Tensor, part: torch.Tensor, options: Any) -> Any:  # type: ignore[override]
        return self._way().all_gather(output, part, options)

    def reduce_scatter_single(self, output: torch.Tensor, whole: torch.Tensor, options: Any) -> Any:
        return self._way().reduce_scatter(output, whole, options)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # type: ignore[assignment]

    def broadcast(self, *arguments: Any) -> Any:
        """DDP's reducer broadcasts nothing but a new order of its buckets."""
        self._route.note_new_buckets()
        return self.stands_in_for.broadcast(*arguments)

    def getBackendName(self) -> str:
        return str(self.stands_in_for.name())

    def _needs_own_group(self, tensor: torch.Tensor) -> bool:
        # DDP's map of the weights in use, which a rank that has joined sends by the job's group.
        if not tensor.is_floating_point():
            return True
        # A bucket from DDP's built-in FP16 hook, which takes no future that Python has made.
        return tensor.dtype is torch.float16 and not hooked_models.isdisjoint(self.ddp_models)

    def _way(self) -> Route:
        """The route for the next collective."""
        if capturing():  # a CUDA graph would outlive the route
            return self._own_way
        if self.exit_vote and self.exit_vote.all_leave():
            self.retire()
        return self._route
