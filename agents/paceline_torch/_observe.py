"""observe(), by which a script turns Paceline on by hand, or offers it a checkpoint."""

import os
from collections.abc import Callable

from paceline.wire.channels import TELEMETRY_DIR_ENV
from paceline_torch import _hooks, _process
from paceline_torch._failsafe import guarded
from paceline_torch._optimizers import hooked_optimizers
from paceline_torch._runtime import Runtime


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
    if TELEMETRY_DIR_ENV not in os.environ:
        return
    _hooks.count_only(optimizers)
    _process.save_checkpoints_with(checkpoint)
    if runtime := turn_on():
        guarded(runtime.start_heartbeats)()


def turn_on() -> Runtime | None:
    """The runtime of this rank. None outside a job that Paceline watches, and without a group."""
    if TELEMETRY_DIR_ENV in os.environ:
        _hooks.install()
    return _process.runtime
