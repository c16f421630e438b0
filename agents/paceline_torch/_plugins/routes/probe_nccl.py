"""Measures a link with NCCL, on a short-lived communicator over the ranks at its two ends.

All GPUs of both nodes take part, so NCCL uses their NICs as it does for the job. At 400 Gbit/s an
operation takes a third of a millisecond, which is less than a host may be late. So the device
times each of many operations, and the median counts.
"""

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from paceline_torch._c10d import new_nccl_group
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._plugins.routes import communicator

MEASURED_MS = 100.0
"""The least time for which operations are repeated."""

_LEAST_PART_BYTES, _MOST_PART_BYTES, _MOST_BYTES = 2**16, 2**24, 2**27
_GROWTH = 4
_LONG_ENOUGH_MS = 10.0
"""An operation that takes this long is not made larger, so that a slow link holds no job long."""
_TRIES_A_SIZE, _MOST_AT_ONCE = 3, 128
_STEADY_WITHIN = 1.5
_LEAST_MS = 0.01
_NO_WATCHDOG = {"TORCH_NCCL_BLOCKING_WAIT": "1"}
"""torch's watchdog would end the job on an error. Without one, `wait()` blocks, and raises it."""


class NcclRate(NamedTuple):
    mbps: float
    is_limited: bool
    """Whether most operations took about as long as the quickest, as they do unless a host lags."""


def measure_link(
    ranks: Sequence[int], device: torch.device, store: Store, timeout: timedelta, like: Any
) -> NcclRate:
    """All of `ranks` call it, between two steps. Raises CannotStart on all of them, or on none.

    Args:
        like: The job's backend, whose settings the communicator keeps.
    """
    with communicator.environment(_NO_WATCHDOG):
        backend: Any = new_nccl_group(store, ranks, timeout, like)
    communicator.start(backend, device, store, timeout)

    most_part_bytes = min(_MOST_PART_BYTES, _MOST_BYTES // len(ranks))
    whole = _allocate(most_part_bytes * len(ranks), device)
    rates: list[NcclRate] = []

    def measure() -> None:
        if whole is None:
            raise RuntimeError("the GPU has no memory to spare")
        rates.append(rate_by(partial(_time_gathers, backend, whole), len(ranks), most_part_bytes))

    votes = PrefixStore("measured", store)
    if objection := communicator.try_together(measure, device, votes, len(ranks), timeout, backend):
        raise communicator.CannotStart(f"NCCL could not measure a link ({objection[:120]})")
    communicator.free(backend)
    return rates[0]


def rate_by(
    time_gathers: Callable[[int, int], list[float]], ranks: int, most_part_bytes: int
) -> NcclRate:
    """Picks a size, and repeats it.

    Args:
        time_gathers: Takes each rank's bytes and a count, and gives each all-gather's time in ms.
            The times are the same on all ranks, which therefore make the same calls.
    """
    part_bytes = _LEAST_PART_BYTES
    while True:
        # These also warm up: NCCL picks a protocol by size, and connects each at its first use.
        quickest_ms = min(time_gathers(part_bytes, _TRIES_A_SIZE))
        if quickest_ms >= _LONG_ENOUGH_MS or part_bytes == most_part_bytes:
            break
        part_bytes = min(part_bytes * _GROWTH, most_part_bytes)

    repeats = min(math.ceil(MEASURED_MS / quickest_ms), _MOST_AT_ONCE)
    times_ms = time_gathers(part_bytes, max(repeats, _TRIES_A_SIZE))
    while len(times_ms) * median(times_ms) < MEASURED_MS:
        times_ms += time_gathers(part_bytes, repeats)

    usual_ms, quick_ms = median(times_ms), sorted(times_ms)[len(times_ms) // 10]
    crossing_bytes = part_bytes * (ranks - 1)
    return NcclRate(8e-3 * crossing_bytes / usual_ms, usual_ms <= _STEADY_WITHIN * quick_ms)


def _allocate(size_bytes: int, device: torch.device) -> torch.Tensor | None:
    """On the job's stream, since the allocator would keep another stream's memory from it."""
    try:
        return torch.empty(size_bytes, dtype=torch.uint8, device=device)
    except torch.cuda.OutOfMemoryError:
        return None


def _time_gathers(backend: Any, whole: torch.Tensor, part_bytes: int, repeats: int) -> list[float]:
    """Each one's time on its slowest rank. Unlike an all-reduce, it always takes the ring."""
    device, output = whole.device, whole[: part_bytes * backend.size()]
    own_part = output.view(backend.size(), part_bytes)[backend.rank()]
    marks = [TimingEvent(device)]
    for _ in range(repeats):
        gather = backend._allgather_base(output, own_part)
        gather.get_future().wait()  # only the stream waits, so the host stays ahead of it
        marks.append(TimingEvent(device))
    torch.cuda.current_stream(device).synchronize()

    times_ms = torch.tensor([b.ms_since(a) for a, b in pairwise(marks)], device=device)
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
    backend.allreduce([times_ms], options).wait()
    return [max(ms, _LEAST_MS) for ms in times_ms.tolist()]
