"""A worker thread that can never keep a failing training process alive."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Tasks = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]

_EXIT_GRACE_S = 5.0


class Background:
    """Runs calls one at a time, in order.

    ThreadPoolExecutor would join at exit without limit, and a call may be waiting for a peer.
    """

    def __init__(self, name: str) -> None:
        self._tasks = _Tasks()
        thread = threading.Thread(target=_work, args=(self._tasks,), name=name, daemon=True)
        thread.start()
        weakref.finalize(self, _stop, self._tasks, thread)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future = Future[T]()
        self._tasks.put((future, call))
        return future


def _work(tasks: _Tasks) -> None:
    while task := tasks.get():
        future, call = task
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        del task, future, call  # or its tensors would live until the next call


def _stop(tasks: _Tasks, thread: threading.Thread) -> None:
    # A thread that comes back from torch while the interpreter shuts down aborts the process.
    tasks.put(None)
    if thread is not threading.current_thread():
        thread.join(_EXIT_GRACE_S)
