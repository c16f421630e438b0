"""Starts and ends Paceline's own NCCL communicators, so that one that fails costs only time."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from paceline_torch._background import Background
from paceline_torch._measure.timing import SideStream
from paceline_torch._plugins.routes.vote import first_objection

_START_S = 60.0


class CannotStart(Exception):
    """Raised on all of a communicator's ranks, or on none. The message is for the job's status."""


def start(backend: Any, device: torch.device, store: Store, timeout: timedelta) -> None:
    """Runs a first collective, for which NCCL makes the communicator. Call it between steps.

    If a rank fails, NCCL leaves its peers waiting with no time limit. So a thread makes the call,
    and is left behind if need be. The job's other ranks would wait `timeout` for this one.
    """
    stream = SideStream(device)

    def first_collective() -> None:
        with stream.entered():
            backend.allreduce([torch.zeros(1, device=device)]).wait()
        stream.drain()

    starter = Background("paceline-communicator")
    started = starter.submit(first_collective)

    def own_objection() -> str | None:
        if not started.done():
            return None
        error = started.exception()
        return " ".join(f"{type(error).__name__}: {error}".split()) if error else ""

    patience_s = min(_START_S, timeout.total_seconds() / 4)
    votes = PrefixStore("started", store)
    if objection := first_objection(votes, backend.size(), patience_s, own_objection):
        Background("paceline-abort").submit(getattr(backend, "abort", None) or backend._shutdown)
        raise CannotStart(f"NCCL could not start another communicator ({objection[:120]})")


def free(backend: Any) -> None:
    """gloo's connections go with its last reference. NCCL's communicator must be ended."""
    if backend.name() == "nccl":
        with suppress(dist.DistError):  # it has failed, and torch has aborted it
            (getattr(backend, "shutdown", None) or backend._shutdown)()
