"""Tells the runtime what the job does. `_patches.py` lists where in torch these hooks sit."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from paceline_torch import _optimizer_hooks, _patches, _process
from paceline_torch._failsafe import guarded
from paceline_torch._measure import collectives, ddp
from paceline_torch._measure.graphs import Graphs
from paceline_torch._measure.steps import training_device
from paceline_torch._measure.timing import capturing
from paceline_torch._optimizers import Update, first_weight
from paceline_torch._plugins.routes import holders

_only_optimizers: WeakSet[Optimizer] | None = None
"""Those that the job has named. None if all count."""
_at_last_forward = WeakKeyDictionary[torch.nn.Module, tuple[int, int]]()
"""For each DDP model, its weights' version and the steps done."""


@cache
@guarded
def install() -> None:
    """Turns Paceline on in this process. All ranks that have a group call it at the same point."""
    _process.install()
    _process.follow_default_group()
    _patches.wrap("torch.distributed.distributed_c10d._update_default_pg", _default_group_setter)
    _optimizer_hooks.install(_before_update, _after_update)
    _patches.wrap("torch.distributed.algorithms.join.Join.notify_join_context", _join_notifier)
    collectives.install()
    holders.install()
    _graphs.install()


def count_only(optimizers: Sequence[Optimizer]) -> None:
    """With none, the updates of all optimizers count."""
    global _only_optimizers
    _only_optimizers = WeakSet(optimizers) if optimizers else None


def _default_group_setter(original: Any) -> Callable[..., None]:
    def update_default_pg(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        _process.follow_default_group()

    return update_default_pg


@guarded
def _before_update(optimizer: Optimizer) -> None:
    if not _counts(optimizer):
        return
    if capturing():
        _graphs.note_captured(Update.of(optimizer))
    elif runtime := _process.runtime_for_step():
        runtime.before_update(Update.of(optimizer), partial(_device_of, optimizer))


@guarded
def _after_update(optimizer: Optimizer) -> None:
    if _process.runtime and _counts(optimizer) and not capturing():
        _process.runtime.after_update()


def _counts(optimizer: Optimizer) -> bool:
    is_named = _only_optimizers is None or optimizer in _only_optimizers
    return is_named and not _is_being_traced()


def _is_being_traced() -> bool:
    """Whether the job runs on fake tensors, as for `make_fx`, or to estimate its memory."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _device_of(optimizer: Optimizer) -> torch.device:
    return training_device(first_weight(optimizer))


def _after_replay(updates: list[Update]) -> None:
    runtime = _process.runtime_for_step() if updates else _process.runtime
    if not runtime:
        return
    runtime.note_movement()
    if updates:
        runtime.before_update(updates[0], partial(training_device, None))
        runtime.after_update()


_graphs = Graphs(_after_replay)


def _join_notifier(original: Any) -> Callable[..., Any]:
    def notify_join_context(joinable: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            _before_forward(joinable)
        return original(joinable)

    return _patches.never_compiled(notify_join_context)


@guarded
def _before_forward(model: object) -> None:
    """A loop with no torch optimizer has made a step when it has changed the weights."""
    runtime = _process.runtime
    if not (runtime and isinstance(model, DistributedDataParallel) and torch.is_grad_enabled()):
        return
    ddp.watch_model(model)
    if runtime.has_explicit_steps or capturing():
        return
    version = sum(weight._version for weight in model.parameters())
    last_version, steps_done = _at_last_forward.get(model, (version, 0))
    if version != last_version and steps_done == runtime.steps_done:
        runtime.next_step(training_device(next(model.parameters(), None)))
    _at_last_forward[model] = version, runtime.steps_done
