"""A sample of a process group's own kinds of traffic, which can be sent over any connections."""

import json
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from paceline.wire.records import TRANSFERS
from paceline_torch._measure.groups import Group

_TAG = 2**31 - 3
"""On gloo, it keeps the sample apart from the job's transfers."""

# NCCL gives trees, rings and all-to-alls different connections, so each kind is sent.
_KINDS = {
    "all_gather": ("all_gather",),
    "reduce_scatter": ("all_gather",),
    "all_to_all": ("all_to_all",),
    "functional collective": ("all_reduce", "all_gather"),
    "barrier": (),
    TRANSFERS: (),
}


class Transfer(NamedTuple):
    """One direction between two members, which are given by their positions in the group."""

    sender: int
    receiver: int
    is_batched: bool
    """NCCL sends a batch by the group's communicator, and a single transfer by the pair's."""

    @property
    def turn(self) -> tuple[int, int, int, int]:
        """An end may block until the other comes, so all members take transfers in this order.

        The pairs of even positions go first, or a pipeline's links would go one after another.
        """
        lower, higher = sorted((self.sender, self.receiver))
        return lower % 2, lower, higher, self.sender


def kinds_of_collectives(operations: Iterable[str]) -> list[str]:
    """The collectives that stand in for the operations of a step, as `Wait` names them."""
    return sorted({kind for name in operations for kind in _KINDS.get(name, ("all_reduce",))})


def transfers_of(group: Group) -> dict[Transfer, int]:
    """How many transfers this rank has begun in the group, by their kind."""
    singles = group.transfers - group.batched_transfers
    counts = {Transfer(*ends, is_batched=False): count for ends, count in singles.items()}
    for ends, count in group.batched_transfers.items():
        counts[Transfer(*ends, is_batched=True)] = count
    return {each: count for each, count in counts.items() if each.sender != each.receiver}


def encode_transfers(counts: dict[Transfer, int]) -> str:
    return json.dumps(list(counts.items()))


def decode_transfers(text: bytes) -> dict[Transfer, int]:
    return {Transfer(*fields): count for fields, count in json.loads(text)}


class Sample:
    def __init__(
        self,
        collectives: Collection[str],
        transfers: Collection[Transfer],
        size_bytes: int,
        device: torch.device,
    ) -> None:
        """All members must give the same collectives and size, and both ends the same transfers."""
        self.size_bytes = size_bytes
        self._collectives, self._device = collectives, device
        self._transfers = sorted(transfers, key=lambda transfer: transfer.turn)
        # Only zeros ever arrive, so all operations can share these.
        self._sent, self._received = torch.zeros(
            2, size_bytes // 4, dtype=torch.float32, device=device
        )

    def send(self, process_group: Any) -> None:
        """Sends it once. It calls the backend, and so passes no route and is not counted."""
        backend = process_group._get_backend(self._device)
        for kind in self._collectives:
            self._begin_collective(kind, backend).wait()

        singles = [each for each in self._transfers if not each.is_batched]
        for work in [self._begin_transfer(each, backend) for each in singles]:
            work.wait()

        if batch := [each for each in self._transfers if each.is_batched]:
            process_group._start_coalescing(self._device)
            for each in batch:
                self._begin_transfer(each, backend)
            process_group._end_coalescing(self._device).wait()

    def _begin_collective(self, kind: str, backend: Any) -> Any:
        part = len(self._sent) // backend.size()
        whole = part * backend.size()
        if kind == "all_gather":
            return backend._allgather_base(self._received[:whole], self._sent[:part])
        if kind == "all_to_all":
            options = dist.AllToAllOptions()
            return backend.alltoall_base(
                self._received[:whole], self._sent[:whole], [], [], options
            )
        return backend.allreduce([self._received])

    def _begin_transfer(self, transfer: Transfer, backend: Any) -> Any:
        if transfer.sender == backend.rank():
            return backend.send([self._sent], transfer.receiver, _TAG)
        return backend.recv([self._received], transfer.sender, _TAG)
