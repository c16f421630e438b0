"""Which runtime this process has: one for each default process group, and none in its forks."""

import atexit
import multiprocessing.util
import os
from collections.abc import Callable
from weakref import ref

import torch.distributed as dist

from paceline_torch._failsafe import failure_listeners, is_on, turn_off
from paceline_torch._measure import collectives
from paceline_torch._plugins.routes.plugin import Routes
from paceline_torch._runtime import Runtime

runtime: Runtime | None = None

_default_group: ref[dist.ProcessGroup] | None = None
"""The last that has been seen. None in a process that has never been a rank."""
_save_checkpoint: Callable[[], object] | None = None
_parents_runtimes: list[Runtime] = []
"""A fork keeps these for ever, since freeing their groups would wait for threads that it lacks."""


def install() -> None:
    atexit.register(_at_exit)
    os.register_at_fork(after_in_child=_leave_to_parent)
    failure_listeners.append(_report_failure)


def follow_default_group() -> None:
    """Call it when the job has made or destroyed its default group. It raises nothing.

    It also runs once Paceline is off, since a remedy that is in force must still let go.
    """
    global _default_group
    try:
        group = dist.group.WORLD if dist.is_initialized() else None
        if group is not None and _default_group and _default_group() is group:
            return
        _close_runtime()
        if group is not None and is_on():
            _default_group = ref(group)
            _open_runtime().plugin(Routes)
    except Exception as error:
        turn_off(error)


def runtime_for_step() -> Runtime | None:
    """A process that steps with no group is a job of its own, unless it is, or was, a rank."""
    is_alone = not _default_group and os.environ.get("WORLD_SIZE", "1") == "1"
    return _open_runtime() if is_alone and not runtime else runtime


def save_checkpoints_with(save: Callable[[], object] | None) -> None:
    """It holds for this run and for all later ones."""
    global _save_checkpoint
    _save_checkpoint = save
    if runtime:
        runtime.checkpointer.save_with(save)


def _open_runtime() -> Runtime:
    global runtime
    runtime = Runtime()
    runtime.checkpointer.save_with(_save_checkpoint)
    if multiprocessing.parent_process():  # a forked worker ends without running atexit
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)
    return runtime


def _close_runtime() -> None:
    global runtime
    ended, runtime = runtime, None
    if ended:
        ended.close()


def _at_exit() -> None:
    try:
        if runtime:
            runtime.stop()
    except Exception as error:
        turn_off(error)


def _leave_to_parent() -> None:
    """A data loader's worker inherits the rank's group, and must not speak for the rank."""
    global runtime
    if runtime:
        _parents_runtimes.append(runtime)
        runtime.leave_to_parent()
    runtime = collectives.waits = None


def _report_failure(reason: str) -> None:
    collectives.waits = None
    if runtime:
        runtime.report_failure(reason)
