"""The direct transport for CUDA tensors."""

from collections import deque
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from paceline_torch._marks import Lane, Mark
from paceline_torch._transports.base import Arrival, Tensors, or_token


class LinkGroups(NamedTuple):
    activations: dist.ProcessGroup
    gradients: dist.ProcessGroup


def new_link_groups(backend: str, timeout: timedelta) -> list[LinkGroups]:
    """For the even links and the odd ones. A collective call.

    Within one NCCL group, a transfer to a late peer holds up those to all others. With these four,
    each rank has a group for each neighbour and direction, however large the job.
    """

    def new_group() -> dist.ProcessGroup:
        group: dist.ProcessGroup = dist.new_group(backend=backend, timeout=timeout)
        return group

    return [LinkGroups(new_group(), new_group()) for _ in range(2)]


class NcclTransport:
    """Waiting on NCCL's work holds up a stream and not the host, so no thread is needed.

    A pending transfer is a running kernel, and anything that synchronises the device waits for
    it: freeing memory, loading a kernel, or the user's own code. Hence `paired`.
    """

    paired = True

    def __init__(
        self,
        inbound: dist.ProcessGroup,
        outbound: dist.ProcessGroup,
        peer: int,
        device: torch.device,
    ) -> None:
        self._inbound, self._outbound, self._peer = inbound, outbound, peer
        self._device, self._lane = device, Lane(device)
        self._unsettled: deque[list[dist.Work]] = deque()

    def expect(self, buffers: Tensors, free_from: Mark) -> Arrival:
        # From the computing stream, a receive would first wait for every operation given so far.
        with self._lane.after(free_from):
            for buffer in or_token(buffers, self._device):
                self._inbound.recv([buffer], self._peer, 0).wait()
        arrived = self._lane.mark()

        def arrival() -> Mark:
            arrived.precede()
            return arrived

        return arrival

    def anticipate(self, like: Tensors) -> None:
        """A receive left pending between steps would trip NCCL's watchdog."""

    def send(self, tensors: Tensors, ready_at: Mark) -> None:
        works = [self._outbound.send([t], self._peer, 0) for t in or_token(tensors, self._device)]
        self._unsettled.append(works)

    def settle(self) -> None:
        for work in self._unsettled.popleft():
            work.wait()
