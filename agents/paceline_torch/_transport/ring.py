"""Ring collectives on host memory, over one stream to the next rank and one from the last.

Each part is summed on one rank and then passed round, so all ranks end with the same bits.
"""

import ctypes
from collections.abc import Sequence

import torch

from paceline_torch._transport.frames import LinkError
from paceline_torch._transport.receiver import Receiver
from paceline_torch._transport.sender import Sender

MESSAGES_UNDER_WAY = 4


class Ring:
    """Its methods take one flat part for each rank, in the ring's order."""

    def __init__(
        self, sender: Sender, receiver: Receiver[None], position: int, timeout_s: float
    ) -> None:
        self._sender, self._receiver = sender, receiver
        self._position, self._timeout_s = position, timeout_s

    def reduce(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """The sum of all ranks' parts at this rank's position."""
        first, *rest = self._backwards(parts)
        total = first.clone()  # a message may still be under way when its collective returns
        for part in rest:
            total = self._pass_on(total, part).add_(part)
        return total

    def gather(self, own: torch.Tensor, parts: Sequence[torch.Tensor]) -> None:
        """`own` must never change again."""
        parts[self._position].copy_(own)
        for part in self._backwards(parts)[:-1]:
            part.copy_(own := self._pass_on(own, part))

    def _backwards(self, parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """From the last rank's, round to this one's."""
        return [parts[self._position - back] for back in range(1, len(parts) + 1)]

    def _pass_on(self, tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        if tensor.numel():
            self._sender.await_room(self._timeout_s)
            self._sender.post(bytes_of(tensor))
        if not like.numel():
            return like.clone()
        with self._receiver.next_message(self._timeout_s) as (data, _):
            if len(data) != like.nbytes:
                raise LinkError(f"{len(data)} bytes have come for a part of {like.nbytes}")
            return torch.frombuffer(data, dtype=like.dtype)


def host_memory(size: int, pinned: bool = False) -> memoryview:
    return bytes_of(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned))


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Without numpy, which a training image need not have."""
    array = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor  # type: ignore[attr-defined]
    return memoryview(array).cast("B")
