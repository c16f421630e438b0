"""Times a rank's training steps, from torch's optimizer hooks."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from paceline.wire.channels import TELEMETRY_DIR_ENV
from paceline_torch._failsafe import guarded
from paceline_torch._heartbeat import HeartbeatSender
from paceline_torch._measure.timing import capturing
from paceline_torch._optimizers import StepCounter, hooked_optimizers
from paceline_torch._plugins.checkpoint import Checkpointer
from paceline_torch._plugins.routes.follower import Follower
from paceline_torch._steps import StepTimer


def observe(optimizer: object = None, *, checkpoint: Callable[[], object] | None = None) -> None:
    """Give Paceline this job's step times and waits, and let it notice a hang.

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


@torch.compiler.disable  # type: ignore[untyped-decorator]
def before_forward(model: torch.nn.Module, _: object) -> None:
    if _Observer.current:
        guarded(_Observer.current.before_forward)(model)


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
        self._timer: StepTimer | None = None
        self._version: int | None = None

    def follows(self, optimizer: Optimizer) -> bool:
        return (self._only is None or optimizer in self._only) and not capturing()

    def before_step(self, optimizer: Optimizer) -> None:
        """A step runs from here to here."""
        if self._counter.begins_step(optimizer):
            weights = (w for group in optimizer.param_groups for w in group["params"])
            self._end_step(weights)

    def before_forward(self, model: torch.nn.Module) -> None:
        """A loop with no torch optimizer has made a step when it has changed the weights."""
        if not self._counter.steps:
            before, self._version = self._version, sum(w._version for w in model.parameters())
            if before not in (None, self._version):
                self._end_step(model.parameters())

    def _end_step(self, weights: Iterator[torch.Tensor]) -> None:
        self._timer = self._timer or StepTimer(self._sender, training_device(next(weights, None)))
        self._timer.end_step()
        Follower.at_optimizer_step(self._timer.device)

    def after_step(self) -> None:
        if self._counter.ends_step() and self._checkpointer:
            self._checkpointer.after_step(self._counter.steps - 1)

    def stop(self) -> None:
        HeartbeatSender.checkpoint = None
        if self._checkpointer:
            self._checkpointer.close()


def training_device(weight: torch.Tensor | None) -> torch.device:
    """An optimizer's weights may be offloaded from the device that computes."""
    if (weight is None or weight.is_cpu) and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if weight is None else weight.device
