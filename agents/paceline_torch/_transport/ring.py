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
    """A collective takes one flat part for each rank, in the ring's order."""

    def __init__(self, sender: Sender, receiver: Receiver[None], position: int) -> None:
        self._sender, self._receiver, self._position = sender, receiver, position

    def reduce(self, parts: Sequence[torch.Tensor], timeout_s: float) -> torch.Tensor:
        """The sum of all ranks' parts at this rank's position."""
        first, *rest = self._backwards(parts)
        total = first.clone()  # the part may be overwritten while its message is under way
        for part in rest:
            total = self._pass_on(total, part, timeout_s).add_(part)
        return total

    def gather(self, own: torch.Tensor, parts: Sequence[torch.Tensor], timeout_s: float) -> None:
        """Fills the parts with every rank's `own`, which must never change again."""
        parts[self._position].copy_(own)
        latest = own
        for part in self._backwards(parts)[:-1]:
            latest = self._pass_on(latest, part, timeout_s)
            part.copy_(latest)

    def flush(self, timeout_s: float) -> None:
        """Waits until the next rank has all that was sent to it."""
        self._sender.flush(timeout_s)

    def fail(self, reason: str) -> None:
        """Ends every wait on this rank, and closes both links, so that its neighbours fail too."""
        self._sender.fail(reason)
        self._receiver.fail(reason)

    def _backwards(self, parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The parts from the previous rank's, round to this one's."""
        return [parts[self._position - back] for back in range(1, len(parts) + 1)]

    def _pass_on(self, tensor: torch.Tensor, like: torch.Tensor, timeout_s: float) -> torch.Tensor:
        """Sends the tensor to the next rank, and returns one from the previous rank."""
        if tensor.numel():
            self._sender.await_room(timeout_s)
            self._sender.post(bytes_of(tensor))
        if not like.numel():
            return like.clone()
        with self._receiver.next_message(timeout_s) as (data, _):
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
