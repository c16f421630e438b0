"""The one mechanism that moves a process group's operations, whoever holds the group.

Python, DDP's reducer and compiled code all begin theirs through a `c10d::` operator. While some
group is rerouted, each of those has a kernel that hands that group's calls to its detour. The job's
group itself never changes, so all that a route holds can be freed again.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from paceline_torch import _patches
from paceline_torch._measure.groups import all_groups
from paceline_torch._plugins.routes import futures
from paceline_torch._plugins.routes.calls import (
    Call,
    Operator,
    group_operators,
    note_reductions,
    unknown_schema,
)
from paceline_torch._plugins.routes.detour import Detour, is_for
from paceline_torch._plugins.routes.holders import groups_of
from paceline_torch._plugins.routes.route import Route

_FUNCTIONAL_BATCH = "_c10d_functional::batch_p2p_ops"

_detours = WeakKeyDictionary[Any, Detour]()
"""By the job's ProcessGroup."""
_decoys = WeakKeyDictionary[Any, Route]()
_installed: ExitStack | None = None


def check_schemas() -> None:
    """Raises DirectiveError if this torch has an operator that no kernel could stand in for."""
    for operator in group_operators():
        if not operator.has_usual_result:
            raise unknown_schema(operator)


def install() -> None:
    """Call it between steps."""
    global _installed
    if _installed:
        return
    _wrap_methods()
    kernels = {f"c10d::{each.name}": _kernel(each) for each in group_operators()}
    if _FUNCTIONAL_BATCH in torch._C._dispatch_get_all_op_names():
        kernels[_FUNCTIONAL_BATCH] = _functional_batch
    _installed = ExitStack()
    _installed.enter_context(_patches.routing_kernels(kernels))


def use(detours: Mapping[Any, Detour]) -> None:
    """From now on these ProcessGroups take these detours, and all others their own connections."""
    global _detours, _installed
    _detours = WeakKeyDictionary(detours)
    if detours:
        install()
    elif _installed and not _may_be_in_use():
        _installed.close()
        _installed = None


@contextmanager
def leading_to(route: Route, decoy: Any) -> Iterator[None]:
    """In here, all calls of this ProcessGroup go to the route, and are not counted."""
    _decoys[decoy] = route
    try:
        yield
    finally:
        del _decoys[decoy]


def _may_be_in_use() -> bool:
    """To take a kernel away under another thread would crash the process. So then they stay."""
    return bool(_decoys) or any(group.is_used_by_other_threads for group in all_groups())


def _kernel(operator: Operator) -> Callable[..., Any]:
    group_at = operator.parameters.index("process_group")

    def is_routed(detour: Detour, keys: Any, values: Sequence[Any]) -> bool:
        """A barrier's tensor may be on any device, and it never leaves the job's connections."""
        return operator.name == "barrier" or is_for(detour.route.device, keys, values)

    def dispatch(keys: Any, *values: Any) -> Any:
        keys = keys.remove(torch._C.DispatchKey.BackendSelect)
        group = dist.ProcessGroup.unbox(values[group_at])
        detour = _detours.get(group)
        is_rerouted = detour and detour.is_open and is_routed(detour, keys, values)
        if not (way := detour if is_rerouted else _decoys.get(group)):
            return operator.overload.redispatch(keys, *values)
        call = Call(operator, keys, values, _file_that_called(kernel))
        with torch._C.DisableTorchFunction():  # the job's modes must not see a route's tensors
            return call.result(way.begin(call))

    kernel = _patches.never_compiled(dispatch)
    return kernel


def _file_that_called(function: Any) -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame.f_back.f_code.co_filename if frame and frame.f_back else ""


@_patches.never_compiled
def _functional_batch(keys: Any, *values: Any) -> Any:
    """It finds its group by name, so the route's group is lent a name for the call."""
    keys = keys.remove(torch._C.DispatchKey.BackendSelect)
    operator = torch.ops._c10d_functional.batch_p2p_ops.default
    registry: Any = torch._C._distributed_c10d
    *others, name = values
    detour = _detours.get(registry._resolve_process_group(name))
    if not (detour and is_for(detour.route.device, keys, values) and detour.is_open):
        return operator.redispatch(keys, *values)
    if (there := detour.group_for_batches()) is detour.route.group.own:
        return operator.redispatch(keys, *values)
    registry._register_process_group(there.group_name, there)
    try:
        return operator.redispatch(keys, *others, there.group_name)
    finally:
        registry._unregister_process_group(there.group_name)


@cache
def _wrap_methods() -> None:
    """These reach a group's backend past the operators."""
    _patches.wrap("torch.distributed.ProcessGroup._start_coalescing", _batch_starter)
    _patches.wrap("torch.distributed.ProcessGroup._end_coalescing", _batch_ender)
    _patches.wrap("torch.distributed.ProcessGroup.abort", _group_aborter)
    _patches.wrap("torch.distributed.ProcessGroupNCCL.abort", _backend_aborter)
    note_reductions()
    futures.install()


def _detour_of_batch(group: Any, device: torch.device) -> Detour | None:
    """Only NCCL has batches."""
    detour = _detours.get(group)
    if not (detour and detour.is_open and (device := torch.device(device)).type == "cuda"):
        return None
    index = torch.cuda.current_device() if device.index is None else device.index
    return detour if torch.device("cuda", index) == detour.route.device else None


def _batch_starter(original: Any) -> Callable[..., Any]:
    def _start_coalescing(self: Any, device_type: torch.device) -> Any:
        detour = _detour_of_batch(self, device_type)
        return original(detour.begin_batch() if detour else self, device_type)

    return _patches.opaque(_start_coalescing)


def _batch_ender(original: Any) -> Callable[..., Any]:
    def _end_coalescing(self: Any, device_type: torch.device) -> Any:
        detour = _detour_of_batch(self, device_type)
        return original(detour.end_batch() if detour else self, device_type)

    return _patches.opaque(_end_coalescing)


def _group_aborter(original: Any) -> Callable[..., Any]:
    def abort(self: Any) -> Any:
        if detour := _detours.get(self):
            detour.abort()
        return original(self)

    return abort


def _backend_aborter(original: Any) -> Callable[..., Any]:
    def abort(self: Any, *args: Any) -> Any:
        for group in groups_of(self):
            if detour := _detours.get(group.own):
                detour.abort()
        return original(self, *args)

    return abort
