"""How tensors cross the link to one neighbouring stage."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

import torch
import torch.distributed as dist

from paceline_torch._background import Background


class Transport(Protocol):
    """One end of a link. Transfers carry no microbatch number, and arrive in the order sent."""

    def expect(self, buffers: Sequence[torch.Tensor]) -> Future[float]:
        """Announce the next transfer in. The future holds its arrival on `time.perf_counter`.

        A step's transfers are all announced at its start, so this must hold up nothing else.
        """

    def anticipate(self, like: Sequence[torch.Tensor]) -> None:
        """Hint at the shapes of the next transfer to be announced. It may never come."""

    def send(self, tensors: Sequence[torch.Tensor]) -> None:
        """Start the next transfer out, without waiting for the peer."""

    def settle(self) -> None:
        """Wait for the oldest unsettled transfer out, and let go of its tensors."""


class GlooTransport:
    """Posts each receive as soon as it is announced, or even hinted at.

    gloo sends a payload only once it has heard that the receive is posted, so a late receive
    pays for a slow link twice. This is not safe on NCCL, where a pending receive blocks a stream.
    """

    def __init__(self, group: dist.ProcessGroup, peer: int, tag: int) -> None:
        """The tag must be new: an earlier transport may have left a receive posted."""
        self._group, self._peer, self._tag = group, peer, tag
        self._ahead: tuple[list[dist.Work], list[torch.Tensor]] | None = None
        self._unsettled: deque[list[dist.Work]] = deque()
        # The stage is often computing when a tensor arrives, so another thread reads the clock.
        self._watcher = Background(f"paceline-link-{peer}")

    def expect(self, buffers: Sequence[torch.Tensor]) -> Future[float]:
        if self._ahead is None:
            works = self._receive(buffers)
            return self._watcher.submit(lambda: _wait(works))
        (works, spares), self._ahead = self._ahead, None

        def collect() -> float:
            arrived = _wait(works)
            for buffer, spare in zip(buffers, spares, strict=True):
                buffer.detach().copy_(spare)
            return arrived

        return self._watcher.submit(collect)

    def anticipate(self, like: Sequence[torch.Tensor]) -> None:
        # Nobody waits on it until it is announced, so no pause between steps can time it out.
        spares = [torch.empty_like(tensor) for tensor in like]
        self._ahead = self._receive(spares), spares

    def send(self, tensors: Sequence[torch.Tensor]) -> None:
        works = [self._group.send([tensor], self._peer, self._tag) for tensor in _or_token(tensors)]
        self._unsettled.append(works)

    def settle(self) -> None:
        _wait(self._unsettled.popleft())

    def _receive(self, buffers: Sequence[torch.Tensor]) -> list[dist.Work]:
        return [self._group.recv([buffer], self._peer, self._tag) for buffer in _or_token(buffers)]


def _or_token(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """A frozen stage is owed no gradient. It gets one byte, so that its link is still timed."""
    return tensors or [torch.zeros(1, dtype=torch.uint8, device="cpu")]


def _wait(works: Sequence[dist.Work]) -> float:
    for work in works:
        work.wait()
    return time.perf_counter()
