"""What the executor needs of a transport."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from paceline_torch._marks import Mark

Tensors = Sequence[torch.Tensor]

Arrival = Callable[[], Mark]
"""Holds back the stage's later work until a transfer is in, and tells when it came."""


class Transport(Protocol):
    """One end of a link. Transfers carry no microbatch number, and arrive in the order sent."""

    paired: bool
    """Whether a pending transfer may hold up the stage. Both ends must then keep one sequence."""

    def expect(self, buffers: Tensors, free_from: Mark) -> Arrival:
        """Announce the next transfer in."""

    def anticipate(self, like: Tensors) -> None:
        """Hint at the shapes of the next transfer to be announced. It may never come."""

    def send(self, tensors: Tensors, ready_at: Mark) -> None:
        """Start the next transfer out, without waiting for the peer."""

    def settle(self) -> None:
        """Let go of the oldest transfer out, which may mean waiting for it."""


def or_token(tensors: Tensors, device: torch.device) -> Tensors:
    """A frozen stage is owed no gradient. It gets one byte, so that its link is still timed."""
    return tensors or [torch.zeros(1, dtype=torch.uint8, device=device)]
