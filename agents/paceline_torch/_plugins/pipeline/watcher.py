"""A thread that waits for gloo's receives, and is never left waiting when the process ends."""

import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from paceline_torch._background import Background
from paceline_torch._c10d import interrupt_gloo

T = TypeVar("T")


class Watcher:
    """A step that is cut short leaves receives that nobody will answer.

    Their wait would end when the peer exits. If this interpreter is shutting down by then, a thread
    that comes back from torch aborts the process. So the wait is interrupted before that.
    """

    def __init__(self, name: str) -> None:
        self._thread = Background(name)
        self._backends: dict[Future[Any], Any] = {}
        """Of the waits that have not ended."""
        weakref.finalize(self, _interrupt, self._backends)

    def submit(self, wait: Callable[[], T], group: Any) -> Future[T]:
        """`wait` waits for a receive in the group."""
        future = self._thread.submit(wait)
        self._backends[future] = group._get_backend(torch.device("cpu"))
        future.add_done_callback(self._backends.pop)
        return future


def _interrupt(backends: dict[Future[Any], Any]) -> None:
    for backend in set(backends.copy().values()):
        interrupt_gloo(backend)
