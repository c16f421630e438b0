"""Keeps a route or a probe from taking the memory and the descriptors that the job needs."""

from dataclasses import dataclass

import torch

from paceline.wire.directive import DirectiveError
from paceline_torch._c10d import can_choose_gloo_peers, check_gloo_group
from paceline_torch._descriptors import check_descriptors
from paceline_torch._measure.groups import Group
from paceline_torch._transport.window import DESCRIPTORS

_COMMUNICATOR_BYTES = 2**30
"""More than NCCL takes for one, with its default buffers."""


@dataclass
class Needs:
    """What a directive would take on this rank."""

    device: torch.device
    descriptors: int = 0
    communicators: int = 0
    copied_bytes: int = 0

    def add_connections(self, group: Group) -> None:
        if group.backend(self.device) == "nccl":
            self.descriptors += DESCRIPTORS
            self.communicators += 1
        else:
            check_gloo_group(group.ranks, peers=2)
            self.descriptors += 2 if can_choose_gloo_peers() else group.ranks

    def add_reordered_ring(self, group: Group) -> None:
        """An all-gather or a reduce-scatter is copied, to put its parts in the ring's order."""
        self.add_connections(group)
        self.copied_bytes += group.largest_bytes

    def add_multipath(self) -> None:
        self.descriptors += DESCRIPTORS

    def add_probe(self, group: Group) -> None:
        """One round's connections may still be open in the next. Its communicators are not."""
        self.descriptors += 2 * DESCRIPTORS
        if group.backend(self.device) == "nccl":
            self.communicators = max(self.communicators, 1)

    def check(self) -> None:
        """Raises DirectiveError if this rank cannot spare it."""
        if self.descriptors:
            check_descriptors(self.descriptors)
        if not self.communicators:
            return
        needed = self.communicators * _COMMUNICATOR_BYTES + self.copied_bytes
        if (spare := _spare_bytes(self.device)) < needed:
            raise DirectiveError(
                f"unfit: it needs {needed / 2**30:.1f} GiB of GPU memory, "
                f"but a rank has only {spare / 2**30:.1f} GiB to spare"
            )


def make_room_for_communicator(device: torch.device) -> None:
    """NCCL cannot use what torch's allocator has cached. Call it on the job's thread."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    if free_bytes < _COMMUNICATOR_BYTES:
        torch.cuda.empty_cache()


def _spare_bytes(device: torch.device) -> int:
    """What is free, and what the allocator has cached beyond the most that it has ever needed."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    memory = torch.cuda.memory_stats(device)
    needed = memory.get("active_bytes.all.peak", 0) + memory.get("inactive_split_bytes.all.peak", 0)
    return int(free_bytes + max(0, memory.get("reserved_bytes.all.current", 0) - needed))
