"""The hooks round an optimizer's step, which work in eager code and under torch.compile.

The compiler traces an optimizer's hooks with its step. A call into Paceline there would break the
job's graph, or fail under `fullgraph=True`. But an assignment to a global stays out of the graph,
and is replayed once the graph has run. So a traced hook only assigns: it drops a trigger, and the
weak reference to that trigger makes the call. Attributes would not do, since the compiler keeps
hold of their old values.
"""

import atexit
import weakref
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from paceline_torch import _patches

_Handler = Callable[[Optimizer], None]


class _Trigger:
    pass


_before: _Handler
_after: _Handler
_starting: Optimizer | None = None
_start_trigger: _Trigger | None = None
_finished: Optimizer | None = None
_finish_trigger: _Trigger | None = None
_watchers: dict[str, weakref.ref[_Trigger]] = {}


def install(before: _Handler, after: _Handler) -> None:
    global _before, _after
    _before, _after = before, after
    _on_start_dropped()
    _on_finish_dropped()
    atexit.register(_watchers.clear)  # the interpreter drops the triggers too, as it shuts down
    _patches.add_hook("torch.optim.optimizer.register_optimizer_step_pre_hook", _pre_hook)
    _patches.add_hook("torch.optim.optimizer.register_optimizer_step_post_hook", _post_hook)


@_patches.never_compiled
def _pre_hook(optimizer: Optimizer, *_: object) -> None:
    global _starting, _start_trigger
    if torch.compiler.is_dynamo_compiling():
        _starting = optimizer
        _start_trigger = None
    else:
        _before(optimizer)


@_patches.never_compiled
def _post_hook(optimizer: Optimizer, *_: object) -> None:
    global _finished, _finish_trigger
    if torch.compiler.is_dynamo_compiling():
        _finished = optimizer
        _finish_trigger = None
    else:
        _after(optimizer)


@_patches.never_compiled
def _on_start_dropped(*_: object) -> None:
    global _starting, _start_trigger
    optimizer, _starting = _starting, None
    _start_trigger = _Trigger()
    _watchers["start"] = weakref.ref(_start_trigger, _on_start_dropped)
    if optimizer is not None:
        _before(optimizer)


@_patches.never_compiled
def _on_finish_dropped(*_: object) -> None:
    global _finished, _finish_trigger
    optimizer, _finished = _finished, None
    _finish_trigger = _Trigger()
    _watchers["finish"] = weakref.ref(_finish_trigger, _on_finish_dropped)
    if optimizer is not None:
        _after(optimizer)
