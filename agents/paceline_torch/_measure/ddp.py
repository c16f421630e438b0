"""Finds the process's DDP models, and times their wait for gradients, which happens in C++."""

import threading
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import unserializable_hook

from paceline_torch._failsafe import guarded
from paceline_torch._measure import collectives
from paceline_torch._measure.groups import Group, group_for
from paceline_torch._measure.timing import capturing
from paceline_torch._patches import never_compiled

_WATCHED_WEIGHTS = 3
"""At each end of a model. Any gradient shows that a backward pass runs, but some may get none."""

ddp_models = WeakSet[DistributedDataParallel]()
hooked_models = WeakSet[DistributedDataParallel]()
"""Those that had a communication hook at their last forward pass."""
_gradient_bytes = WeakKeyDictionary[Group, int]()
"""For each of the models' groups."""
models_seen = 0
"""Unlike the set's size, it does not depend on when garbage is collected."""
_backward_pass = -1
_forward_thread: int | None = None


def has_hook(model: DistributedDataParallel) -> bool:
    """Whether the model has a communication hook. It deadlocks inside a backward pass."""
    return bool(model._get_ddp_logging_data().get("comm_hook"))


def is_inside_backward() -> bool:
    """Whether a backward pass is calling, also from a communication hook on a thread of gloo's."""
    is_other_thread = _forward_thread not in (None, threading.get_ident())
    return is_other_thread or torch._C._current_graph_task_id() != -1


def watch_model(model: DistributedDataParallel) -> None:
    """Call it before each forward pass."""
    global _forward_thread, models_seen
    if torch._C._current_graph_task_id() != -1:  # it runs again, under activation checkpointing
        return
    _forward_thread = threading.get_ident()
    if hasattr(model, "reducer") and has_hook(model):
        hooked_models.add(model)
    if model in ddp_models:
        return
    ddp_models.add(model)
    models_seen += 1
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if group := group_for(model.process_group):
        size = sum(weight.numel() * weight.element_size() for weight in trained)
        _gradient_bytes[group] = max(size, _gradient_bytes.get(group, 0))
    for weight in {*trained[:_WATCHED_WEIGHTS], *trained[-_WATCHED_WEIGHTS:]}:
        weight.register_hook(_on_gradient)


@unserializable_hook  # type: ignore[untyped-decorator]
@never_compiled
def _on_gradient(_: torch.Tensor) -> None:
    if not torch.compiler.is_compiling():
        _time_gradient_sync()


@guarded
def _time_gradient_sync() -> None:
    """DDP waits in a callback at the end of the pass, which will run between two of ours."""
    global _backward_pass
    current = torch._C._current_graph_task_id()
    if collectives.waits and current not in (-1, _backward_pass) and not capturing():
        _backward_pass = current
        _after_backward(_before_gradient_sync)


@guarded
def _before_gradient_sync() -> None:
    waits = collectives.waits
    group = next(filter(collectives.has_unseen, _gradient_bytes), None)
    if not (waits and group):
        return
    group.ddp_passes += 1
    if not any(group_for(model.process_group) is group for model in hooked_models):
        group.count_bytes(_gradient_bytes[group], "all_reduce")  # a hook's calls count themselves
    group.latest_operation = "all_reduce"
    call = waits.enter()
    _after_backward(lambda: collectives.leave(call, (group, "gradient all_reduce")))


def _after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(partial(_call, callback))


@never_compiled
def _call(callback: Callable[[], None]) -> None:
    callback()
