"""Watches every way in which a rank waits for others, below torch's Python API.

Calls are passed on as they are. DDP's reducer and the functional collectives begin theirs in C++,
so those show only in their groups' counts, and in the waits that follow.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from paceline.wire.records import TRANSFERS
from paceline_torch import _patches
from paceline_torch._failsafe import guarded, turn_off
from paceline_torch._measure.groups import Group, all_groups, group_for
from paceline_torch._measure.waits import Call, Key, Waits

T = TypeVar("T")
_KeyOf = Callable[..., Key | None]
"""Takes a call's positional arguments, and says what the call would wait for."""

_ROUND_A_RING = "all_reduce", "all_gather", "reduce_scatter"
_COUNTED_UNEVENLY = "send", "recv", "recv_anysource", "monitored_barrier"
"""gloo counts these among a group's collectives, though not equally often on all members."""
_NO_ARGUMENT = object()

waits: Waits | None = None
"""Where waits are added up. None before a run's first step, and once Paceline is off."""
_works = WeakKeyDictionary[Any, Key]()
"""By each Work that has not been waited for."""
_last_key: Key | None = None
_last_functional: Group | None = None


def install() -> None:
    for method, operation in _patches.GROUP_METHODS.items():
        wrapper_for = partial(_group_method, method=method, operation=operation)
        _patches.wrap(f"torch.distributed.ProcessGroup.{method}", wrapper_for)
    _watch("torch.distributed.ProcessGroup._end_coalescing", lambda *_: _last_key)
    _watch("torch.distributed.Work.wait", lambda work, *_: _works.pop(work, _last_key))
    _watch("torch.distributed._broadcast_coalesced", partial(_key_of_collective, "", "broadcast"))
    _patches.wrap("torch.cuda.Stream.wait_event", _stream_wait)
    _patches.wrap_kernel(
        "_c10d_functional::wait_tensor",
        partial(_watched, name="wait_tensor", key_of=_key_of_functional),
    )


def timed_wait(wait: Callable[[], T], operation: str, group: Group | None = None) -> T:
    """Times what Paceline itself waits for in a group's place. By default, that of all ranks."""
    group = group or group_for(dist.group.WORLD)
    key = (group, operation) if group else None
    call = _enter()
    result = None
    try:
        result = wait()
        return result
    finally:
        leave(call, key, result)


def timed_transfer(group: Any, wait: Callable[[], object]) -> Callable[[], object]:
    """A function that times `wait`, as one for a transfer in this torch group."""
    return partial(timed_wait, wait, TRANSFERS, group_for(group or dist.group.WORLD))


@guarded
def count_transfer(group: Any, peer: int, sends: bool) -> None:
    """Counts a transfer that bypasses its torch group. `peer` is a global rank."""
    group = group or dist.group.WORLD
    if known := group_for(group):
        known.count_transfer(dist.get_group_rank(group, peer), sends)


@contextmanager
def untimed() -> Iterator[None]:
    """Waits in here hold up only a stream of Paceline's own, and are not the job's."""
    call = _enter()
    try:
        yield
    finally:
        leave(call and Call(began=None, stalls_compute=False), key=None)


def leave(call: Call | None, key: Key | None, result: object = None) -> None:
    """Ends a call that may have waited. If its result is a Work, the real wait is yet to come."""
    if not (current := waits):
        return
    try:
        if call:
            current.leave(call, key)
        if not (key and current.timing):
            return
        if isinstance(result, dist.Work):
            _works[result] = key
        else:
            key[0].seen = key[0].begun
    except Exception as error:
        turn_off(error)


def _enter() -> Call | None:
    try:
        return waits.enter() if waits else None
    except Exception as error:
        turn_off(error)
        return None


def _watch(name: str, key_of: _KeyOf) -> None:
    _patches.wrap(name, partial(_watched, name=name.rpartition(".")[2], key_of=key_of))


def _watched(original: Any, name: str, key_of: _KeyOf) -> Callable[..., Any]:
    def watched(self: Any = _NO_ARGUMENT, /, *args: Any, **kwargs: Any) -> Any:
        if self is _NO_ARGUMENT:
            return original(**kwargs)
        key = call = result = None
        try:  # inline, since this runs thousands of times a step
            key = key_of(self, *args)
            call = waits.enter() if waits else None
        except Exception as error:
            turn_off(error)
        try:
            result = original(self, *args, **kwargs)
            return result
        finally:
            leave(call, key, result)

    # pybind tells an override's call of its base by the caller's name, and would else recurse.
    watched.__code__ = watched.__code__.replace(co_name=name)
    return _patches.opaque(watched)


def _group_method(original: Any, method: str, operation: str) -> Callable[..., Any]:
    watched = _watched(original, method, partial(_key_of_collective, method, operation))
    if method not in _COUNTED_UNEVENLY:
        return watched

    def uncounted(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        group = guarded(group_for)(self)
        before = group.begun if group else 0
        try:
            return watched(self, *args, **kwargs)
        finally:
            if group:
                group.unshared += group.begun - before

    return _patches.opaque(uncounted)


def _stream_wait(original: Any) -> Callable[..., None]:
    def wait_event(self: Any, *args: Any, **kwargs: Any) -> None:
        call = _enter() if waits and guarded(waits.computes_on)(self) else None
        try:
            original(self, *args, **kwargs)
        finally:
            leave(call, key=None)

    return _patches.never_compiled(wait_event)


def _key_of_collective(method: str, operation: str, torch_group: Any, *args: Any) -> Key | None:
    global _last_key
    if not (group := group_for(torch_group)):
        _last_key = None
        return None
    if operation != TRANSFERS:
        group.latest_operation = operation
        group.called += 1
    elif method != "recv_anysource" and len(args) > 1:
        group.count_transfer(args[1], sends=method == "send")
    if waits and not waits.holds_up_the_step():
        group.is_used_by_other_threads = True
    elif waits and waits.timing and operation in _ROUND_A_RING:
        size = max(map(_bytes_in, args[:2]), default=0)
        group.count_bytes(size, operation)
        group.largest_bytes = max(group.largest_bytes, size)
    _last_key = group, operation
    return _last_key


def _bytes_in(argument: Any) -> int:
    if type(argument) is list:
        return sum(map(_bytes_in, argument))
    if type(argument) in (torch.Tensor, torch.nn.Parameter) and argument.layout == torch.strided:
        return int(argument.nbytes)
    return 0


def _key_of_functional(result: object, *_: object) -> Key | None:
    """The wait does not name its group. That is one which has collectives not yet waited for."""
    global _last_functional
    if not (waits and waits.timing):
        return None
    if not (_last_functional and has_unseen(_last_functional)):
        _last_functional = next(filter(has_unseen, all_groups()), _last_functional)
    if not _last_functional:
        return None
    # The kind is not known either. An all-reduce sends twice this, and a reduce-scatter more.
    _last_functional.count_bytes(_bytes_in(result), "all_gather")
    return _last_functional, "functional collective"


def has_unseen(group: Group) -> bool:
    return group.begun != group.seen
