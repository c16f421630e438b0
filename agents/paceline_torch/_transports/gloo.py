"""The direct transport for CPU tensors."""

from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist

from paceline_torch._background import Background
from paceline_torch._marks import Mark
from paceline_torch._transports.base import Arrival, Tensors, or_token

_CPU = torch.device("cpu")


class GlooTransport:
    """Posts each receive as soon as it is announced, or even hinted at.

    gloo sends a payload only once it has heard that the receive is posted, so a late receive
    pays for a slow link twice.
    """

    paired = False

    def __init__(self, group: dist.ProcessGroup, peer: int, tag: int) -> None:
        """The tag must be new: an earlier transport may have left a receive posted."""
        self._group, self._peer, self._tag = group, peer, tag
        self._ahead: tuple[list[dist.Work], list[torch.Tensor]] | None = None
        self._unsettled: deque[list[dist.Work]] = deque()
        # The stage is often computing when a tensor arrives, so another thread reads the clock.
        self._watcher = Background(f"paceline-link-{peer}")

    def expect(self, buffers: Tensors, free_from: Mark) -> Arrival:
        if self._ahead is None:
            works = self._receive(buffers)
            return self._watcher.submit(lambda: _wait(works)).result
        (works, spares), self._ahead = self._ahead, None

        def collect() -> Mark:
            arrived = _wait(works)
            for buffer, spare in zip(buffers, spares, strict=True):
                buffer.detach().copy_(spare)
            return arrived

        return self._watcher.submit(collect).result

    def anticipate(self, like: Tensors) -> None:
        # Nobody waits on it until it is announced, so no pause between steps can time it out.
        spares = [torch.empty_like(tensor) for tensor in like]
        self._ahead = self._receive(spares), spares

    def send(self, tensors: Tensors, ready_at: Mark) -> None:
        works = [self._group.send([t], self._peer, self._tag) for t in or_token(tensors, _CPU)]
        self._unsettled.append(works)

    def settle(self) -> None:
        _wait(self._unsettled.popleft())

    def _receive(self, buffers: Tensors) -> list[dist.Work]:
        return [self._group.recv([b], self._peer, self._tag) for b in or_token(buffers, _CPU)]


def _wait(works: Sequence[dist.Work]) -> Mark:
    for work in works:
        work.wait()
    return Mark(_CPU)
