"""How tensors cross the link to one neighbouring stage."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

import torch
import torch.distributed as dist

from paceline_torch._background import Background

# Keeps these transfers apart from any that the user's code makes on the same group.
_TAG = 0x7ACE


class Transport(Protocol):
    """One end of a link. Transfers carry no microbatch number, and arrive in the order sent."""

    def expect(self, buffers: Sequence[torch.Tensor]) -> Future[float]:
        """Announce the next transfer in. The future holds its arrival on `time.perf_counter`.

        A step's transfers are all announced at its start, so this must hold up nothing else.
        """

    def send(self, tensors: Sequence[torch.Tensor]) -> None:
        """Start the next transfer out, without waiting for the peer."""

    def settle(self) -> None:
        """Wait for the oldest unsettled transfer out, and let go of its tensors."""


class GlooTransport:
    """Posts each receive as soon as it is announced.

    gloo sends a payload only once it has heard that the receive is posted, so a late receive
    pays for a slow link twice. This is not safe on NCCL, where a pending receive blocks a stream.
    """

    def __init__(self, group: dist.ProcessGroup, peer: int) -> None:
        self._group, self._peer = group, peer
        self._unsettled: deque[list[dist.Work]] = deque()
        # The stage is often computing when a tensor arrives, so another thread reads the clock.
        self._watcher = Background(f"paceline-link-{peer}")

    def expect(self, buffers: Sequence[torch.Tensor]) -> Future[float]:
        works = [self._group.recv([buffer], self._peer, _TAG) for buffer in _or_token(buffers)]
        return self._watcher.submit(lambda: _wait(works))

    def send(self, tensors: Sequence[torch.Tensor]) -> None:
        works = [self._group.send([tensor], self._peer, _TAG) for tensor in _or_token(tensors)]
        self._unsettled.append(works)

    def settle(self) -> None:
        _wait(self._unsettled.popleft())


def _or_token(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """A frozen stage is owed no gradient. It gets one byte, so that its link is still timed."""
    return tensors or [torch.zeros(1, dtype=torch.uint8, device="cpu")]


def _wait(works: Sequence[dist.Work]) -> float:
    for work in works:
        work.wait()
    return time.perf_counter()
