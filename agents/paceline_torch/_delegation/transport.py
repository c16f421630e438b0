"""Delegated transfers, after Adaptra: through host memory and CPU threads, away from compute."""

import atexit
import ctypes
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import accumulate

import torch

from paceline_torch._background import Background
from paceline_torch._delegation.channel import Channel
from paceline_torch._delegation.mailbox import LinkError, Mailbox
from paceline_torch._delegation.routes import Connector
from paceline_torch._timing import SideStream, TimingEvent

Tensors = Sequence[torch.Tensor]

_ALIGNMENT = 64


class DelegatedTransport:
    """One end of a link. Transfers arrive in the order sent, with at most `window` under way."""

    def __init__(
        self,
        connector: Connector,
        name: str,
        window: int,
        device: torch.device,
        timeout_s: float,
    ) -> None:
        pinned, clock = device.type == "cuda", SideStream(device)

        def allocate(size: int) -> memoryview:
            # torch caches pinned blocks, so this is cheap from the second step on.
            with clock.entered():
                block = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            return _bytes_of(block)

        self._allocate = allocate
        self._mailbox = Mailbox(name, window, allocate, clock.mark, timeout_s)
        self.channel = Channel(self._mailbox, connector)
        self._out_stream, self._sender = SideStream(device), Background("paceline-delegate-out")
        self._in_stream, self._receiver = SideStream(device), Background("paceline-delegate-in")
        self.close = weakref.finalize(self, _closer(self._sender, self.channel))
        """Once the transfers out are through. It does not wait for that."""
        self.close.atexit = False

    def expect(self, buffers: Tensors, free_from: TimingEvent) -> Future[TimingEvent]:
        """Announce the next transfer in. The result says when it came."""

        def deliver() -> TimingEvent:
            with self._mailbox.next_message() as (data, arrived):
                with self._in_stream.after(free_from):
                    for buffer, part in zip(buffers, _parts(data, buffers), strict=True):
                        buffer.detach().copy_(part, non_blocking=True)
                self._in_stream.drain()
            return arrived

        return self._receiver.submit(deliver)

    def send(self, tensors: Tensors, ready_at: TimingEvent) -> Future[None]:
        """Done once the tensors have been copied. It does not wait for the peer."""

        def stage() -> None:
            self._mailbox.await_room()
            with self._out_stream.after(ready_at):
                data = self._allocate(_offsets(tensors)[-1])
                for tensor, part in zip(tensors, _parts(data, tensors), strict=True):
                    part.copy_(tensor.detach(), non_blocking=True)
            self._out_stream.drain()
            self._mailbox.post(data)

        staged = self._sender.submit(stage)
        staged.add_done_callback(self._pass_on_failure)
        return staged

    def _pass_on_failure(self, staged: Future[None]) -> None:
        """Nobody waits for a send yet, so its failure must end the wait for the answer."""
        if error := staged.exception():
            self._mailbox.fail(f"a transfer could not be sent: {error}")


def _closer(sender: Background, channel: Channel) -> Callable[[], None]:
    """A step may end with its last gradients under way, so the process waits for them at exit."""

    def at_exit() -> None:
        sender.submit(channel.close).result()

    def close() -> None:
        sender.submit(channel.close).add_done_callback(lambda _: atexit.unregister(at_exit))

    atexit.register(at_exit)
    return close


def _offsets(tensors: Tensors) -> list[int]:
    """Where each tensor starts in a message, and last the message's size, which is never 0."""
    *starts, end = accumulate((t.nbytes + -t.nbytes % _ALIGNMENT for t in tensors), initial=0)
    return [*starts, max(1, end)]


def _parts(data: memoryview, like: Tensors) -> list[torch.Tensor]:
    *offsets, size = _offsets(like)
    if size != len(data):
        raise LinkError(f"a transfer of {len(data)} bytes does not fit the {size} expected")
    whole = torch.frombuffer(data, dtype=torch.uint8)
    return [
        whole[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for offset, tensor in zip(offsets, like, strict=True)
    ]


def _bytes_of(block: torch.Tensor) -> memoryview:
    """Without numpy, which a training image need not have."""
    array = (ctypes.c_ubyte * block.numel()).from_address(block.data_ptr())
    array.owner = block  # type: ignore[attr-defined]
    return memoryview(array).cast("B")
