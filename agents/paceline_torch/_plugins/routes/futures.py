"""Collectives that a thread of Paceline's carries out, as Works that torch accepts."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import OpType, _create_work_from_future  # type: ignore[attr-defined]
from torch.futures import Future

from paceline_torch import _patches

INTERRUPT_S = 5.0
"""How long a thread is given to notice that it has been interrupted."""

Result = Future[list[torch.Tensor]]


def install() -> None:
    _patches.wrap("torch.distributed.Work.wait", _checked_wait)


def new_result(device: torch.device) -> Result:
    return Future(devices=[device] if device.type == "cuda" else [])


def work_of(result: Result) -> Any:
    """A boxed Work. An error that Python sets on a future is a mere value until it is raised."""
    return _create_work_from_future(result.then(lambda done: done.value())).boxed()


def future_of(work: Any) -> Result | None:
    """None for a Work that has none, such as gloo's reduce-scatter."""
    try:
        result: Result = work.get_future()
    except RuntimeError:
        return None
    return result


def run_or_fail(collective: Callable[[], None], result: Result) -> None:
    """Hands an error to the future, as a dead peer fails a collective of the job's own group.

    Only the message is passed on, and only once the error is gone. A future never lets go of its
    error or of that error's context, whose traceback would keep the route's connections alive.
    """
    try:
        collective()
        return
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
    result.set_exception(RuntimeError(message))  # type: ignore[arg-type]


def wait_before_reducer(result: Result) -> None:
    """Has the backward pass that is under way wait in Python, before DDP's reducer waits.

    A signal's handler then runs here. After the reducer's own wait it would run inside a call of
    torch's that turns its `SystemExit` into a `RuntimeError`.
    """
    is_in_backward = torch._C._current_graph_task_id() != -1
    if is_in_backward and threading.current_thread() is threading.main_thread():
        done = _event_for(result)

        @_patches.never_compiled
        def wait() -> None:
            done.wait()

        torch.autograd.Variable._execution_engine.queue_callback(wait)


def _event_for(result: Result) -> threading.Event:
    done = threading.Event()
    result.add_done_callback(lambda _: done.set())
    return done


def _checked_wait(original: Any) -> Callable[..., Any]:
    """torch's Work for a future takes no time-out, and would pass over an error in silence."""

    def wait(self: Any, timeout: timedelta = timedelta(0)) -> Any:
        is_untyped = self._get_op_type() == OpType.UNKNOWN.value and type(self) is dist.Work
        if not (result := future_of(self) if is_untyped else None):
            return original(self, timeout)
        if timeout and not _event_for(result).wait(_seconds(timeout)):
            raise RuntimeError("Operation timed out!")
        original(self)
        result.value()
        return True

    return _patches.opaque(wait)


def _seconds(timeout: timedelta | float) -> float:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
