"""Divides a rerouted group's calls between its route and its own connections, in their order."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from paceline_torch._measure.timing import capturing
from paceline_torch._plugins.routes.calls import TRANSFER_OPERATORS, Call, unboxed
from paceline_torch._plugins.routes.determinism import ExitVote
from paceline_torch._plugins.routes.moved import Moved
from paceline_torch._plugins.routes.ordering import GlooOrder, NcclOrder
from paceline_torch._plugins.routes.route import Route


class Detour:
    def __init__(self, route: Route, exit_vote: ExitVote | None) -> None:
        """`exit_vote` is for a route that does not keep the job's bits."""
        self.route, self._exit_vote = route, exit_vote
        self.home: Moved | None = None
        """Fresh connections that carry what the group's own otherwise would."""
        self.has_left = False
        """Whether all ranks have gone back to their own connections, in the middle of a step."""
        self._order = NcclOrder() if route.group.backend(route.device) == "nccl" else GlooOrder()
        self._training_thread = threading.get_ident()
        self._is_in_own_batch = False

    @property
    def is_open(self) -> bool:
        """Whether the caller may take the route now.

        A CUDA graph would outlive the route. And the job's other threads, such as a checkpoint's,
        make no steps, so their calls could fall on either side of a switch.
        """
        is_over = self.has_left and not self.home
        return not (is_over or capturing() or self._is_on_another_of_the_jobs_threads())

    def begin_step(self) -> None:
        self._training_thread = threading.get_ident()
        self._order.forget_completed()
        if self._exit_vote:
            self._exit_vote.begin_step()
        self.route.begin_step()

    def begin(self, call: Call) -> Any:
        route = self.route
        goes_home = bool(self.home and self.home.adopt(call))
        if call.operator.name in TRANSFER_OPERATORS:
            return route.begin(call) if route.process_group else call.begin()
        may_leave = not (self.has_left or self._is_in_own_batch)
        if self._exit_vote and may_leave and self._exit_vote.all_leave():
            self.has_left = True
        is_taken = not (self.has_left or self._is_in_own_batch) and route.takes(call)
        self._order.before(call, is_taken)
        if is_taken or goes_home:
            route.group.diverted += 1
        work = route.begin(call) if is_taken else route.begin_on_own(call)
        self._order.note(unboxed(work), is_taken)
        return work

    def wait_for_route(self) -> None:
        """Keeps NCCL's order when the route ends: later work follows its last collective."""
        self._order.leave_route()
        self._order.forget()

    def interrupt(self) -> None:
        """Fails what waits on the route. Any later call takes the job's own connections."""
        self.has_left = True
        self._order.forget()
        self.route.interrupt()
        if self.home:
            self.home.interrupt()
            self.home = None

    def abort(self) -> None:
        self.route.abort()
        if self.home:
            self.home.abort()

    def begin_batch(self) -> Any:
        """Returns the process group in which NCCL is to coalesce the calls that follow."""
        self._is_in_own_batch = not self.route.process_group
        return self.group_for_batches()

    def end_batch(self) -> Any:
        self._is_in_own_batch = False
        return self.group_for_batches()

    def group_for_batches(self) -> Any:
        at_home = self.home.process_group if self.home else None
        return self.route.process_group or at_home or self.route.group.own

    def _is_on_another_of_the_jobs_threads(self) -> bool:
        """Not those of autograd, gloo or Paceline, which may run a hook on one rank only."""
        ident = threading.get_ident()
        if ident == self._training_thread:
            return False
        thread = next((each for each in threading.enumerate() if each.ident == ident), None)
        if thread is None or thread is threading.main_thread():
            return False
        return not thread.name.startswith(("Dummy-", "paceline-"))


def is_for(device: torch.device, keys: Any, values: Sequence[Any]) -> bool:
    """Whether a call has real tensors on the device. NCCL has other communicators for others."""
    if keys.highestPriorityTypeId().name.removeprefix("Sparse").lower() != device.type:
        return False
    return device.type == "cpu" or _first_device(values) == device


def _first_device(values: Sequence[Any]) -> torch.device | None:
    for value in values:
        if isinstance(value, torch.Tensor):
            return value.device
        if isinstance(value, list) and (device := _first_device(value)):
            return device
    return None
