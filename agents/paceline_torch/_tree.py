"""A tree over the members of a gloo group. For a few bytes, a ring would be all latency."""

from datetime import timedelta
from typing import Any, NamedTuple

import torch

_FAN_IN = 4
_TAG = 2**31 - 3


class Tree(NamedTuple):
    """One member's place. The first member is the root."""

    position: int
    size: int

    @property
    def parent(self) -> int | None:
        return (self.position - 1) // _FAN_IN if self.position else None

    @property
    def children(self) -> range:
        first = self.position * _FAN_IN + 1
        return range(first, min(first + _FAN_IN, self.size))

    @property
    def neighbours(self) -> set[int]:
        return {*self.children} if self.parent is None else {self.parent, *self.children}

    def take_greatest(self, group: Any, tensor: torch.Tensor, timeout: timedelta) -> None:
        """Replaces each element with the greatest that any member has. All members call it."""
        parts = {child: torch.empty_like(tensor) for child in self.children}
        arrivals = [group.recv([part], child, _TAG) for child, part in parts.items()]
        for part, arrival in zip(parts.values(), arrivals, strict=True):
            arrival.wait(timeout)
            torch.maximum(tensor, part, out=tensor)

        if self.parent is not None:
            greatest = torch.empty_like(tensor)
            arrival = group.recv([greatest], self.parent, _TAG)
            departure = group.send([tensor], self.parent, _TAG)
            arrival.wait(timeout)
            departure.wait(timeout)
            tensor.copy_(greatest)

        departures = [group.send([tensor], child, _TAG) for child in self.children]
        for departure in departures:
            departure.wait(timeout)
