"""Delegated transfers, after Adaptra: through host memory and CPU threads, away from compute."""

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import accumulate

import torch

from paceline_torch._background import Background
from paceline_torch._measure.timing import SideStream, TimingEvent
from paceline_torch._transport.frames import LinkError
from paceline_torch._transport.interfaces import Interface
from paceline_torch._transport.receiver import Receiver
from paceline_torch._transport.ring import host_memory
from paceline_torch._transport.sender import Sender
from paceline_torch._transport.sockets import Offer

Tensors = Sequence[torch.Tensor]

_ALIGNMENT = 64


class DelegatedTransport:
    """One end of a link. Transfers arrive in the order sent, with at most `window` under way."""

    def __init__(
        self,
        interfaces: Sequence[Interface],
        swap_offers: Callable[[str], str],
        name: str,
        window: int,
        device: torch.device,
    ) -> None:
        pinned, clock = device.type == "cuda", SideStream(device)

        def allocate(size: int) -> memoryview:
            # torch caches pinned blocks, so this is cheap from the second step on.
            with clock.entered():
                return host_memory(size, pinned)

        self._allocate = allocate
        self._incoming = Receiver(name, interfaces, window, allocate, clock.mark)
        try:
            offer = Offer.decode(swap_offers(self._incoming.offer.encode()))
        except BaseException:
            self._incoming.abort()
            raise
        self.outgoing = Sender(name, interfaces, offer, window)
        self._out_stream, self._sender = SideStream(device), Background("paceline-delegate-out")
        self._in_stream, self._receiver = SideStream(device), Background("paceline-delegate-in")
        self.close = weakref.finalize(self, _abort, self.outgoing, self._incoming)
        """Ends all waits and closes both streams. A step that has ended has nothing under way."""

    def expect(
        self, buffers: Tensors, free_from: TimingEvent, timeout_s: float
    ) -> Future[TimingEvent]:
        """Announce the next transfer in. The result says when it came."""

        def deliver() -> TimingEvent:
            with self._incoming.next_message(timeout_s) as (data, arrived):
                # Only in inference mode may a thread write to every tensor, as a backend does.
                with torch.inference_mode(), self._in_stream.after(free_from):
                    for buffer, part in zip(buffers, _parts(data, buffers), strict=True):
                        buffer.detach().copy_(part, non_blocking=True)
                self._in_stream.drain()
            return arrived

        return self._receiver.submit(deliver)

    def send(self, tensors: Tensors, ready_at: TimingEvent, timeout_s: float) -> Callable[[], None]:
        """Begins the next transfer out, and returns a call that waits until the peer has it.

        torch's runtime makes that call at the step's end, so a finished step needs no more of this
        process, and no operation within the step is held up.
        """

        def stage() -> None:
            self.outgoing.await_room(timeout_s)
            with self._out_stream.after(ready_at):
                data = self._allocate(_offsets(tensors)[-1])
                for tensor, part in zip(tensors, _parts(data, tensors), strict=True):
                    part.copy_(tensor.detach(), non_blocking=True)
            self._out_stream.drain()
            self.outgoing.post(data)

        def wait() -> None:
            staged.result()
            self.outgoing.flush(timeout_s)

        staged = self._sender.submit(stage)
        staged.add_done_callback(self._pass_on_failure)
        return wait

    def _pass_on_failure(self, staged: Future[None]) -> None:
        """Nobody waits for a send yet, so its failure must end the wait for the answer."""
        if error := staged.exception():
            self._incoming.fail(self.outgoing.failure or f"a transfer could not be sent: {error}")


def _abort(outgoing: Sender, incoming: Receiver[TimingEvent]) -> None:
    outgoing.abort()
    incoming.abort()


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
