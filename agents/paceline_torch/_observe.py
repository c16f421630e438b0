"""observe()."""

import logging
import os
from collections import deque
from collections.abc import Callable

import torch

from paceline.wire.channels import TELEMETRY_DIR_ENV
from paceline_torch._adapter_c10d import collectives_begun
from paceline_torch._checkpoint import Checkpointer
from paceline_torch._heart import Heart
from paceline_torch._marks import Mark

log = logging.getLogger("paceline")

_WATCHED_PARAMETERS = 4
_MAX_STEPS_AHEAD = 64


def observe(
    optimizer: torch.optim.Optimizer, *, checkpoint: Callable[[], object] | None = None
) -> None:
    """Give Paceline this job's step times and ranks, and let it notice a hang.

    Call it on every rank, after `init_process_group`. It works with any parallelism and backend,
    and never makes the host wait for the GPU. Without `checkpoint` it sends nothing over the
    network. Outside a TrainingJob it does nothing.

    Args:
        optimizer: The one whose `step()` ends a training step. A wrapper that keeps it in
            `.optimizer`, as Megatron's does, will do.
        checkpoint: Saves what the job resumes from, and returns once that is durable. Before an
            evacuation, all ranks call it at the end of the same `optimizer.step()`, so it may
            use collectives. If it raises, the job trains on and is not restarted.
    """
    inner = optimizer
    while not isinstance(inner, torch.optim.Optimizer) and hasattr(inner, "optimizer"):
        inner = inner.optimizer
    if not isinstance(inner, torch.optim.Optimizer):
        raise TypeError(f"observe() takes a torch optimizer, not {type(optimizer).__name__}")
    if checkpoint is not None and not callable(checkpoint):
        raise TypeError(f"checkpoint must be a function, not {type(checkpoint).__name__}")
    if TELEMETRY_DIR_ENV in os.environ:
        _Observer(inner, checkpoint)


class _Observer:
    current: "_Observer | None" = None

    def __init__(
        self, optimizer: torch.optim.Optimizer, checkpoint: Callable[[], object] | None
    ) -> None:
        if _Observer.current:
            _Observer.current.stop()
        _Observer.current = self
        weights = [
            w for group in optimizer.param_groups for w in group["params"] if w.requires_grad
        ]
        self._device = weights[0].device if weights else torch.device("cpu")
        self._heart = Heart()
        self._last_gradient: Mark | None = None
        self._last_step: Mark | None = None
        self._unread: deque[tuple[Mark | None, Mark | None, Mark]] = deque(maxlen=_MAX_STEPS_AHEAD)

        # Backward ends at the first layers, which some optimisers list last.
        firsts = [
            w for group in optimizer.param_groups for w in group["params"][:_WATCHED_PARAMETERS]
        ]
        watched = {id(w): w for w in firsts + weights[-_WATCHED_PARAMETERS:] if w.requires_grad}
        self._hooks = [weight.register_hook(self._on_gradient) for weight in watched.values()]
        self._hooks.append(optimizer.register_step_pre_hook(self._on_step))
        if checkpoint:
            self._hooks.append(optimizer.register_step_post_hook(Checkpointer(checkpoint).on_step))

    def stop(self) -> None:
        Heart.checkpoint = None
        for hook in self._hooks:
            hook.remove()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_gradient(self, _: torch.Tensor) -> None:
        self._last_gradient = Mark(self._device)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_step(self, *_: object) -> None:
        """A step runs from here to here. It is reported once the device has caught up."""
        try:
            now = Mark(self._device)
            # With other groups, ranks also wait where this cannot see, and would look busy.
            gradient = self._last_gradient if len(collectives_begun()) == 1 else None
            self._unread.append((self._last_step, gradient, now))
            self._last_step, self._last_gradient = now, None
            while self._unread and all(mark.reached for mark in filter(None, self._unread[0])):
                began, gradient, ended = self._unread.popleft()
                self._heart.step_done(_ms(began, ended), _ms(gradient, ended))
        except RuntimeError as error:
            log.warning("No longer observing this job: %s", error)
            self._heart.stop()
            self._unread = deque(maxlen=0)


def _ms(start: Mark | None, end: Mark) -> float | None:
    return round(end.ms_since(start), 3) if start else None
