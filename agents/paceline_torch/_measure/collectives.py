"""Wraps every way in which a rank waits for others, below torch's Python API.

Calls are passed on as they are. DDP's reducer and the functional collectives begin theirs in C++,
so those show only in their groups' counts, and in the waits that follow.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch._dynamo.decorators import skip
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import unserializable_hook

from paceline.wire.records import TRANSFERS
from paceline_torch._failsafe import guarded, is_on, turn_off
from paceline_torch._measure.groups import Group, all_groups, group_for, latest_operations
from paceline_torch._measure.timing import TimingEvent, capturing
from paceline_torch._measure.waits import Key, Waits

_OPERATIONS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "all_to_all": "all_to_all",
    "monitored_barrier": "barrier",
    "send": TRANSFERS,
    "recv": TRANSFERS,
} | {name: name for name in ("broadcast", "barrier", "reduce", "gather", "scatter")}
"""By how a method's name begins."""
_ROUND_A_RING = "all_reduce", "all_gather", "reduce_scatter"
_MOST_WORKS, _WATCHED_WEIGHTS = 4096, 3

T = TypeVar("T")
_KeyOf = Callable[..., Key | None]

_waits: Waits | None = None
_works: dict[int, Key] = {}
"""By the id of each that has not been waited for."""
_last: Key | None = None
_last_functional: Group | None = None
ddp_models = WeakSet[DistributedDataParallel]()
_gradient_bytes = WeakKeyDictionary[Group, int]()
"""For each of their groups."""
_backward_pass = -1


def watch_collectives(device: torch.device) -> Waits:
    global _waits
    _waits = Waits(device)
    _wrap_all()
    return _waits


def timed_transfer(group: Any, wait: Callable[[], object]) -> Callable[[], object]:
    """For a transfer that Paceline itself waits for, or carries."""
    own = group_for(group or dist.group.WORLD)
    timed = _timed(lambda _: wait(), lambda _: (own, TRANSFERS) if own else None)
    return lambda: timed(None)


def timed_wait(wait: Callable[[], T], operation: str, group: Group | None = None) -> T:
    """For what Paceline carries in the group's place. By default, that of all ranks."""
    own = group or group_for(dist.group.WORLD)
    result: T = _timed(lambda _: wait(), lambda _: (own, operation) if own else None)(None)
    return result


def as_collective_of(group: Group, operation: str, begin: Callable[[], T]) -> T:
    latest_operations[group.id] = operation
    # DDP begins its own from C++, untimed, and a step must show the same waits on any route.
    is_ddps = group in _gradient_bytes and torch._C._current_graph_task_id() != -1
    if is_ddps and operation == "all_reduce":
        return begin()
    return timed_wait(begin, operation, group)


@guarded
def count_transfer(group: Any, peer: int, sends: bool) -> None:
    """Of one that bypasses its group. `peer` is a global rank."""
    if _waits and (own := group_for(group := group or dist.group.WORLD)):
        own.count_transfer(dist.get_group_rank(group, peer), sends)


@cache
def _wrap_all() -> None:
    for name in (name for name in dir(dist.ProcessGroup) if not name.startswith("__")):
        if start := next((s for s in _OPERATIONS if name.lstrip("_").startswith(s)), None):
            operation = _OPERATIONS[start]
            _wrap(dist.ProcessGroup, name, _of_operation(name, operation), operation)
    # A batch of operations begins here, and one work stands for them all.
    _wrap(dist.ProcessGroup, "_end_coalescing", lambda *_: _last)
    _wrap(dist.Work, "wait", lambda work, *_: _works.pop(id(work), _last))
    _wrap(dist, "_broadcast_coalesced", _of_operation("", "broadcast"), "broadcast")
    _watch_functional_waits()
    _wrap_ddp()


@cache
def _watch_functional_waits() -> torch.library.Library:
    """Kernels for real tensors, which no compiler runs, hashes or traces. The cache keeps them."""
    operator = torch.ops._c10d_functional.wait_tensor.default

    def torchs_kernel(tensor: torch.Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, tensor)

    kernel = torch.compiler.disable(_timed(torchs_kernel, _of_functional))
    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in "CPU", "CUDA":
        library.impl("wait_tensor", kernel, device)
    return library


def _of_operation(name: str, operation: str) -> _KeyOf:
    def key_of(group: Any, *arguments: Any) -> Key | None:
        global _last
        own = group_for(group)
        if own and name in ("send", "recv") and len(arguments) > 1:
            own.count_transfer(arguments[1], sends=name == "send")
        elif own and operation in _ROUND_A_RING:
            sizes = (_bytes_in(argument) for argument in arguments[:2])
            own.count_bytes(max(sizes, default=0), operation)
        return (_last := (own, operation) if own else None)

    return key_of


def _bytes_in(argument: object) -> int:
    tensor = argument[0] if type(argument) is list and argument else argument
    return tensor.nbytes if type(tensor) is torch.Tensor and not tensor.is_sparse else 0


def _of_functional(*_: object) -> Key | None:
    global _last_functional
    if not (_last_functional and _has_unseen(_last_functional)):
        _last_functional = next(filter(_has_unseen, all_groups()), _last_functional)
    return (_last_functional, "functional collective") if _last_functional else None


def _has_unseen(group: Group) -> bool:
    return group.begun != group.seen


def _wrap(owner: Any, name: str, key_of: _KeyOf, operation: str = "") -> None:
    original = getattr(owner, name)
    timed = torch.compiler.disable(_named(_timed(original, key_of), name))
    is_transfer = operation == TRANSFERS

    # It runs thousands of times a step. In an untimed one it calls no Python, so that it costs
    # little and leaves torch.compile nothing to trace.
    def call(*args: Any, **kwargs: Any) -> Any:
        if not args:
            return original(**kwargs)
        if operation and not is_transfer:
            latest_operations[id(args[0])] = operation
        if is_transfer or (_waits and _waits.timing):
            return timed(*args, **kwargs)
        return original(*args, **kwargs)

    call.__name__, call.__doc__ = name, original.__doc__
    setattr(owner, name, skip(_named(call, name)))


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """pybind tells an override's call of its base by the caller's name, and would else recurse."""
    function.__code__ = function.__code__.replace(co_name=name)
    return function


def _timed(original: Any, key_of: _KeyOf) -> Callable[..., Any]:
    def timed(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        waits, key, began, result = _waits, None, None, None
        try:
            key = key_of(self, *args) if waits and is_on() else None
            if counted := waits and key and not waits.inside and waits.holds_up_the_step():
                began = waits.begin()
        except Exception as error:
            counted = False
            turn_off(error)
        try:
            return (result := original(self, *args, **kwargs))
        finally:
            if waits and key and (counted or waits.timing):
                _after(waits, key, began, result, bool(counted))

    return timed


def _after(
    waits: Waits, key: Key, began: TimingEvent | None, result: object, counted: bool
) -> None:
    try:
        if counted:
            waits.end(began, key)
        if isinstance(result, dist.Work):
            if len(_works) >= _MOST_WORKS:
                _works.clear()
            _works[id(result)] = key
        elif waits.timing:
            key[0].seen = key[0].begun
    except Exception as error:
        turn_off(error)


def _wrap_ddp() -> None:
    """It calls this before each forward pass, with or without `join()`."""
    original = Join.notify_join_context

    @wraps(original)
    def notify_join_context(joinable: Any) -> Any:
        _watch_gradients(joinable)
        return original(joinable)

    Join.notify_join_context = staticmethod(torch.compiler.disable(notify_join_context))  # type: ignore[method-assign]


@guarded
def _watch_gradients(model: object) -> None:
    """Any weight's gradient shows that a backward pass is under way, but some may get none."""
    if isinstance(model, DistributedDataParallel) and model not in ddp_models:
        ddp_models.add(model)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        if group := group_for(model.process_group):
            size = sum(weight.numel() * weight.element_size() for weight in trained)
            _gradient_bytes[group] = max(size, _gradient_bytes.get(group, 0))
        for weight in {*trained[:_WATCHED_WEIGHTS], *trained[-_WATCHED_WEIGHTS:]}:
            weight.register_hook(_on_gradient)


@unserializable_hook  # type: ignore[untyped-decorator]
def _on_gradient(_: torch.Tensor) -> None:
    if not torch.compiler.is_compiling():
        _time_gradient_sync()


@guarded
def _time_gradient_sync() -> None:
    """DDP waits in a callback at the end of the pass, which will run between these two."""
    global _backward_pass
    current = torch._C._current_graph_task_id()
    if current not in (-1, _backward_pass) and not capturing():
        _backward_pass = current
        torch.autograd.Variable._execution_engine.queue_callback(_before_gradient_sync)


@guarded
def _before_gradient_sync() -> None:
    if (waits := _waits) and (group := next(filter(_has_unseen, _gradient_bytes), None)):
        group.ddp_passes += 1
        group.count_bytes(_gradient_bytes[group], "all_reduce")
        latest_operations[group.id] = "all_reduce"
        key, began = (group, "gradient all_reduce"), waits.begin()
        torch.autograd.Variable._execution_engine.queue_callback(
            lambda: _after(waits, key, began, None, counted=True)
        )
