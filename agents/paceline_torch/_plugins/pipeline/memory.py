"""How many activations a rank has room for, from what they are measured to take."""

import ctypes
import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import torch

from paceline.pipeline import Operation, PlanError, actions, peak_activations
from paceline_torch._plugins.pipeline.layout import Layout

# The rest is for what sampling misses: fragmentation, evaluation, a checkpoint.
_USABLE_SHARE = 0.5
_MIB = 2**20
_CGROUP_FILES = {
    "/sys/fs/cgroup/memory.max": "memory.current",
    "/sys/fs/cgroup/memory/memory.limit_in_bytes": "memory.usage_in_bytes",
}


class ActivationBudget:
    def __init__(self, layout: Layout, stated: int | None) -> None:
        """A stated cap is taken on trust, in place of a measured one."""
        self._layout, self._stated = layout, stated
        self._own = layout.own_order[layout.index]
        self._sizes: Mapping[int, int] = {}
        self._retained = self._proven = 0
        self.cap = self._clamped(stated or 0)
        """Never less than the job's own order holds."""

    def measured(self, sizes: Mapping[int, int], retained: int) -> None:
        """While the job's own order runs.

        Args:
            sizes: The bytes of one microbatch's activations, for each stage where that is known.
            retained: What any other order keeps alive besides.
        """
        if self._stated or sizes.keys() != set(self._layout.stages):
            return
        self._sizes, self._retained = sizes, retained
        # The last stage's are the largest, but no plan holds more of them. `check` makes sure.
        last = self._layout.shape.stages - 1
        size = max(
            (size for stage, size in sizes.items() if stage != last), default=sizes.get(last, 1)
        )
        self.cap = self._clamped(peak_activations(self._own) + (self._room() - retained) // size)

    def check(self, operations: str) -> None:
        """Raises PlanError if this rank's part of a plan would not fit, as things are now."""
        if (peak := peak_activations(operations)) > self.cap:
            rank = self._layout.ranks[self._layout.index]
            raise PlanError(
                f"over the cap: rank {rank} would hold {peak} activations of {self.cap}"
            )
        if self._sizes and (needed := self._extra_bytes(operations)) > (room := self._room()):
            raise PlanError(
                f"over the cap: it needs {needed // _MIB} MiB more, and {room // _MIB} are spare"
            )

    def note_use(self, operations: str) -> None:
        """An allocator keeps what a plan has used, so that no longer shows as free."""
        if self._sizes:
            self._proven = max(self._proven, self._extra_bytes(operations))

    def _room(self) -> int:
        return max(self._proven, int(_USABLE_SHARE * free_bytes(self._layout.device)))

    def _extra_bytes(self, operations: str) -> int:
        def peak(order: str) -> int:
            change = {Operation.FORWARD: 1, Operation.BACKWARD: 0, Operation.WEIGHT: -1}
            own = actions(order, self._layout.index)
            return max(accumulate(change[a.operation] * self._sizes[a.stage] for a in own))

        return peak(operations) - peak(self._own) + self._retained

    def _clamped(self, cap: int) -> int:
        everything = self._layout.shape.microbatches * len(self._layout.stages)
        return max(peak_activations(self._own), min(cap, everything))


class _MallocInfo(ctypes.Structure):
    _fields_ = [
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    ]


def allocated_bytes(device: torch.device) -> int:
    """It never waits for the device. 0 where the C library does not tell."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    if not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return 0
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    return int(info.mapped + info.in_use)


def free_bytes(device: torch.device) -> int:
    """What this rank could still take, beyond the most that its allocator has needed so far."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
        held, most = torch.cuda.memory_reserved(device), torch.cuda.max_memory_reserved(device)
        return max(0, min(free + held, allowed) - most)
    free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, IndexError):
        free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    for limit, usage in _CGROUP_FILES.items():
        with suppress(OSError, ValueError):  # "max" is no limit
            allowed, used = (
                int(f.read_text()) for f in (Path(limit), Path(limit).with_name(usage))
            )
            free = min(free, max(0, allowed - used))
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
