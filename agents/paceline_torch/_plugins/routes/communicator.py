"""Tries Paceline's own communicators, and ends them, so that one that fails costs only time."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from paceline_torch._background import Background
from paceline_torch._c10d import delete_nccl_keys, interrupt_gloo
from paceline_torch._measure.timing import SideStream, TimingEvent
from paceline_torch._plugins.routes import watchdog
from paceline_torch._plugins.routes.resources import make_room_for_communicator
from paceline_torch._plugins.routes.vote import first_objection

_LONGEST_TRIAL_S = 60.0

_idle_streams: dict[torch.device, SideStream] = {}
"""They are reused, since the allocator keeps memory for each stream that has ever had any."""


class CannotStart(Exception):
    """Raised on all of a communicator's ranks, or on none. The message is for the job's status."""


def start(
    backend: Any, device: torch.device, store: Store, timeout: timedelta, *, is_eager: bool = False
) -> None:
    """Runs a first collective, for which NCCL makes the communicator. Call it between steps.

    Args:
        is_eager: Whether transfers are to share the communicator, as they do under `device_id=`.
    """

    def add_up_ones() -> None:
        if is_eager:  # it makes a communicator even if there is one, so it must come first
            backend.eager_connect_single_device(device)
        total = torch.ones(1, dtype=torch.int32, device=device)
        backend.allreduce([total]).wait()
        if (ones := int(total.item())) != backend.size():
            raise RuntimeError(f"{backend.size()} ones added up to {ones}")

    if backend.name() == "nccl":
        make_room_for_communicator(device)
    votes = PrefixStore("started", store)
    if objection := try_together(add_up_ones, device, votes, backend.size(), timeout, backend):
        library = "NCCL" if backend.name() == "nccl" else backend.name()
        raise CannotStart(f"{library} could not start another communicator ({objection[:120]})")
    if backend.name() == "nccl":
        delete_nccl_keys(store, backend)


def try_together(
    task: Callable[[], object],
    device: torch.device,
    store: Store,
    ranks: int,
    timeout: timedelta,
    backend: Any = None,
) -> str:
    """Runs a task on all of a group's ranks. All get "" if all succeed in time, or one's reason.

    If a rank fails, NCCL leaves its peers waiting with no time limit. So a thread runs the task,
    and is left behind if need be.

    Args:
        store: Used for no other vote.
        timeout: How long the job's other ranks would wait for this one.
        backend: The one that the task uses. It is aborted on all ranks unless all succeed.
    """
    stream = _idle_streams.pop(device, None) or SideStream(device)
    jobs_work = TimingEvent(device)
    is_on_nccl = backend is not None and backend.name() == "nccl"
    silence: watchdog.Silence | None = None

    def run() -> None:
        nonlocal silence
        with stream.after(jobs_work):
            stream.drain()  # NCCL may deadlock if it starts beside the job's own collectives
            if is_on_nccl:
                silence = watchdog.Silence(stream)
            task()
        stream.drain()

    worker = Background("paceline-communicator")
    tried = worker.submit(run)

    def own_objection() -> str | None:
        if not tried.done():
            return silence.objection() if silence else None
        error = tried.exception()
        return " ".join(f"{type(error).__name__}: {error}".split()) if error else ""

    patience_s = min(_LONGEST_TRIAL_S, timeout.total_seconds() / 4)
    objection = first_objection(store, ranks, patience_s, own_objection)
    if not objection:  # otherwise the stream may still wait for a peer
        _idle_streams[device] = stream
    elif backend is not None:
        if is_on_nccl:
            watchdog.line_up_to_abort(stream, PrefixStore("aborting", store), ranks)
        abort(backend)
    return objection


def abort(backend: Any) -> None:
    """Fails all that waits in a backend, and waits for no peer."""
    if backend.name() == "nccl":
        Background("paceline-abort").submit(getattr(backend, "abort", None) or backend._shutdown)
    else:
        interrupt_gloo(backend)


def free(backend: Any) -> None:
    """gloo's connections go with its last reference. NCCL's communicator must be ended."""
    if backend.name() == "nccl":
        with suppress(dist.DistError):  # it has failed, and torch has aborted it
            (getattr(backend, "shutdown", None) or backend._shutdown)()


@contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    """For the settings that torch or NCCL reads anew for each communicator."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
