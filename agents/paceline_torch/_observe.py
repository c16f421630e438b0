"""Times a rank's training steps, from torch's optimizer hooks."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle, unserializable_hook

from paceline.wire.channels import TELEMETRY_DIR_ENV
from paceline_torch._c10d import collectives_begun
from paceline_torch._checkpoint import Checkpointer
from paceline_torch._failsafe import guarded
from paceline_torch._heartbeat import HeartbeatSender
from paceline_torch._optimizers import StepCounter, hooked_optimizers
from paceline_torch._timing import TimingEvent, capturing

_WATCHED_OPTIMIZERS = _WATCHED_PARAMETERS = 4
_MAX_STEPS_AHEAD = 64


def observe(optimizer: object = None, *, checkpoint: Callable[[], object] | None = None) -> None:
    """Give Paceline this job's step times and ranks, and let it notice a hang.

    An instrumented job needs it only for `checkpoint`. Call it on every rank, after
    `init_process_group`. It works with any parallelism and backend, and never makes the host wait
    for the GPU. Outside a TrainingJob and `paceline run`, it does nothing.

    Args:
        optimizer: The one whose `step()` ends a training step, in any wrapper, or a list of them.
            By default, all that the process has.
        checkpoint: Saves what the job resumes from, and returns once that is durable. Before an
            evacuation, all ranks call it at the end of the same `optimizer.step()`, so it may
            use collectives. If it raises, the job trains on and is not restarted.
    """
    optimizers = hooked_optimizers(optimizer)
    if not (optimizers or optimizer is None or hasattr(optimizer, "step")):
        raise TypeError(f"observe() takes a torch optimizer, not {type(optimizer).__name__}")
    if checkpoint is not None and not callable(checkpoint):
        raise TypeError(f"checkpoint must be a function, not {type(checkpoint).__name__}")
    if TELEMETRY_DIR_ENV in os.environ:
        _start(optimizers, checkpoint)


@guarded
def before_injected_step(optimizer: Optimizer) -> None:
    """In an instrumented job. A script that calls Paceline itself keeps its own count of steps."""
    is_rank = dist.is_initialized() or os.environ.get("WORLD_SIZE", "1") == "1"
    if is_rank and not HeartbeatSender.current:
        _Observer.current = _Observer((), None)
    if not _register_hooks.cache_info().currsize:
        _before_step(optimizer)


def after_injected_step(optimizer: Optimizer) -> None:
    if not _register_hooks.cache_info().currsize:
        _after_step(optimizer)


@guarded
def _start(optimizers: Sequence[Optimizer], checkpoint: Callable[[], object] | None) -> None:
    if _Observer.current:
        _Observer.current.stop()
    _Observer.current = _Observer(optimizers, checkpoint)
    _register_hooks()


@cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


@guarded
def _before_step(optimizer: Optimizer, *_: object) -> None:
    if (observer := _Observer.current) and observer.follows(optimizer):
        observer.before_step(optimizer)


@guarded
def _after_step(optimizer: Optimizer, *_: object) -> None:
    if (observer := _Observer.current) and observer.follows(optimizer):
        observer.after_step()


class _Observer:
    current: "_Observer | None" = None

    def __init__(self, only: Sequence[Optimizer], checkpoint: Callable[[], object] | None) -> None:
        self._only = WeakSet(only) if only else None
        self._sender, self._counter = HeartbeatSender(), StepCounter()
        self._checkpointer = Checkpointer(checkpoint) if checkpoint else None
        self._device = torch.device("cpu")
        self._watched = WeakSet[Optimizer]()
        self._hooks: list[RemovableHandle] = []
        self._last_gradient: TimingEvent | None = None
        self._last_step: TimingEvent | None = None
        self._unread: deque[tuple[TimingEvent | None, TimingEvent | None, TimingEvent]] = deque(
            maxlen=_MAX_STEPS_AHEAD
        )

    def follows(self, optimizer: Optimizer) -> bool:
        return (self._only is None or optimizer in self._only) and not capturing()

    def before_step(self, optimizer: Optimizer) -> None:
        """A step runs from here to here. It is reported once the device has caught up."""
        if len(self._watched) < _WATCHED_OPTIMIZERS and optimizer not in self._watched:
            self._watch_gradients(optimizer)
        if not self._counter.begins_step(optimizer):
            return
        now = TimingEvent(self._device)
        # With other groups, ranks also wait where this cannot see, and would look busy.
        gradient = self._last_gradient if len(collectives_begun()) == 1 else None
        self._unread.append((self._last_step, gradient, now))
        self._last_step, self._last_gradient = now, None
        while self._unread and all(mark.reached for mark in filter(None, self._unread[0])):
            began, gradient, ended = self._unread.popleft()
            self._sender.step_done(_ms(began, ended), _ms(gradient, ended))

    def after_step(self) -> None:
        if self._counter.ends_step() and self._checkpointer:
            self._checkpointer.after_step(self._counter.steps - 1)

    def stop(self) -> None:
        HeartbeatSender.checkpoint = None
        if self._checkpointer:
            self._checkpointer.close()
        for hook in self._hooks:
            hook.remove()

    def _watch_gradients(self, optimizer: Optimizer) -> None:
        self._watched.add(optimizer)
        groups = [[w for w in g["params"] if w.requires_grad] for g in optimizer.param_groups]
        # Backward ends at the first layers, which some optimizers list last.
        ends = [w for group in groups for w in group[:_WATCHED_PARAMETERS]]
        ends += [w for group in groups for w in group][-_WATCHED_PARAMETERS:]
        if ends and self._device.type == "cpu":
            self._device = ends[0].device
        self._hooks += (w.register_hook(_on_gradient) for w in {id(w): w for w in ends}.values())

    @guarded
    def on_gradient(self) -> None:
        self._last_gradient = TimingEvent(self._device)


@unserializable_hook  # type: ignore[untyped-decorator]
def _on_gradient(_: torch.Tensor) -> None:
    if not torch.compiler.is_compiling() and _Observer.current:
        _Observer.current.on_gradient()


def _ms(start: TimingEvent | None, end: TimingEvent) -> float | None:
    return round(end.ms_since(start), 3) if start else None
