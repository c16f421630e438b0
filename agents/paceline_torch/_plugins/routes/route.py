"""A way for one group's collectives to go."""

import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from paceline_torch._measure.collectives import timed_wait
from paceline_torch._measure.ddp import as_collective_of
from paceline_torch._measure.groups import Group
from paceline_torch._patches import never_compiled

INTERRUPT_S = 5.0
"""How long a thread is given to notice that it has been interrupted."""


class Route:
    """The base class leaves every collective to the job's own group.

    A subclass may do so too, if all ranks choose alike. A collective returns a `Work`.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self.device = group, device

    def all_reduce(self, tensor: torch.Tensor, options: Any) -> Any:
        return self.group.own.allreduce([tensor], options)

    def all_gather(self, output: torch.Tensor, part: torch.Tensor, options: Any) -> Any:
        return self.group.own._allgather_base(output, part, options)

    def reduce_scatter(self, output: torch.Tensor, whole: torch.Tensor, options: Any) -> Any:
        return self.group.own._reduce_scatter_base(output, whole, options)

    def start(self) -> None:
        """Called on all ranks at the step from which they take the route. Raises CannotStart."""

    def begin_step(self, ddp_models: Collection[DistributedDataParallel]) -> None:
        """Called between steps, with the DDP models that take this route."""

    def note_new_buckets(self) -> None:
        """Called on all ranks, also on those that have joined, when DDP rebuilds its buckets."""

    def interrupt(self) -> None:
        """Fails the collectives that threads still wait for, and returns when they have stopped."""

    def close(self) -> None:
        """Frees what the route holds, once its collectives are through."""

    def _timeout(self, options: Any) -> timedelta:
        """How long the job's own group would wait for this collective. A job may change that."""
        timeout: timedelta = options.timeout
        return timeout if timeout > timedelta(0) else self.group.timeout(self.device)

    def _diverted(self, operation: str, begin: Callable[[], Any]) -> Any:
        """Begins a collective, and has it counted and timed as one of the job's own group."""
        self.group.diverted += 1
        return as_collective_of(self.group, operation, begin)


@contextmanager
def failing(future: Future[torch.Tensor]) -> Iterator[None]:
    """Hands an error to the future, as a dead peer fails a collective of the job's own group.

    Only the message is passed on. A future never lets go of its error, and the traceback would
    keep the route's connections alive.
    """
    try:
        yield
        return
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        traceback.clear_frames(error.__traceback__)
    future.set_exception(RuntimeError(message))  # type: ignore[arg-type]


class FutureWork(dist.Work):
    """A collective that ends when a Python future is completed."""

    def __init__(self, future: Future[torch.Tensor], group: Group, operation: str) -> None:
        super().__init__()
        # An error that Python has set on a future is only a value to C++, until it is raised.
        self._future = future.then(lambda done: done.value())
        self._group, self._operation = group, operation

    def wait(self, timeout: object = None) -> bool:
        timed_wait(self._future.wait, self._operation, self._group)
        return True

    def get_future(self) -> Future[torch.Tensor]:
        return self._future

    def wait_before_reducer(self) -> None:
        """Has the backward pass that is under way wait in Python, before DDP's reducer waits.

        A signal's handler then runs here. After the reducer's own wait it would run inside a call
        of torch's that turns its `SystemExit` into a `RuntimeError`.
        """
        is_in_backward = torch._C._current_graph_task_id() != -1
        if is_in_backward and threading.current_thread() is threading.main_thread():
            done = threading.Event()
            self._future.add_done_callback(lambda _: done.set())

            @never_compiled
            def wait() -> None:
                done.wait()

            torch.autograd.Variable._execution_engine.queue_callback(wait)
