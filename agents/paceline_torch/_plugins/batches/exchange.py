"""What the ranks send one another in a rebalanced step, over a CPU group of Paceline's own."""

import io
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions, Store

from paceline.wire.records import MAX_MICROBATCHES
from paceline_torch._c10d import new_gloo_group

_LENGTH_TAG, _DATA_TAG = 0, 1


class Offer(NamedTuple):
    """What one rank has loaded."""

    structure: int
    lockstep: bool
    sizes: tuple[int, ...]
    """Empty if it must run them as they are."""


class Exchange:
    def __init__(self, store: Store, timeout: timedelta) -> None:
        """A collective call."""
        self._ranks = dist.get_world_size()
        self._group = new_gloo_group(store, range(self._ranks), timeout)
        self.timeout = timeout
        """How long it waits for a peer. The job may change its own group's at any time."""
        self.deals = 0
        """How often the ranks have traded offers."""

    def close(self) -> None:
        """The job may keep a deal, and with it this object, for longer than its own group."""
        self._group = None

    def offers(self, own: Offer) -> list[Offer]:
        numbers = [own.structure, own.lockstep, *own.sizes]
        padding = [0] * (2 + MAX_MICROBATCHES - len(numbers))
        row = torch.tensor(numbers + padding, dtype=torch.int64, device="cpu")
        table = row.repeat(self._ranks, 1)
        options = AllgatherOptions()
        options.timeout = self.timeout
        self._group.allgather([list(table)], [row], options).wait()
        self.deals += 1
        width = 2 + int(table[:, 2:].count_nonzero(dim=1).max())
        return [
            Offer(structure, bool(lockstep), tuple(filter(None, sizes)))
            for structure, lockstep, *sizes in table[:, :width].tolist()
        ]

    def swap(self, outgoing: Mapping[int, object], senders: Sequence[int]) -> dict[int, Any]:
        """Tensors and numbers, in lists. Both arguments and the result go by rank."""
        group, sending = self._group, list[dist.Work]()
        for rank, value in outgoing.items():
            torch.save(value, buffer := io.BytesIO())
            data = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
            length = torch.tensor([len(data)], device="cpu")
            sending += group.send([length], rank, _LENGTH_TAG), group.send([data], rank, _DATA_TAG)
        received = {}
        for rank in senders:
            length = torch.tensor([0], device="cpu")
            group.recv([length], rank, _LENGTH_TAG).wait(self.timeout)
            incoming = bytearray(int(length))
            data = torch.frombuffer(incoming, dtype=torch.uint8)
            group.recv([data], rank, _DATA_TAG).wait(self.timeout)
            received[rank] = torch.load(io.BytesIO(incoming), "cpu", weights_only=True)
        for work in sending:
            work.wait(self.timeout)
        return received
