"""The scheduling problem, after Adaptra (arXiv 2504.19232), with a memory cap added.

Each microbatch needs three operations on each stage. A stage runs one at a time, and takes
microbatches in order within each kind. Sending never holds up compute.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple, Self

Order = tuple[str, ...]
"""A plan: for each stage, its operations as a string such as "FFBWBW"."""


class Operation(StrEnum):
    FORWARD = "F"
    BACKWARD = "B"
    """The gradient of the stage's input, which the stage before is waiting for."""
    WEIGHT = "W"
    """The gradient of its weights, which nobody waits for."""


class Gaps(NamedTuple):
    """The least time between two arrivals over a link, in each direction: what bandwidth costs.

    It is 0 under pure latency. It equals the delay on a serial link, which carries one transfer
    at a time.
    """

    activations: float = 0.0
    gradients: float = 0.0


_NO_GAPS = Gaps()


@dataclass(frozen=True, kw_only=True)
class Problem:
    microbatches: int
    forward_ms: tuple[float, ...]
    backward_ms: tuple[float, ...]
    weight_ms: tuple[float, ...]
    link_delay_ms: tuple[float, ...]
    """Link i joins stages i and i + 1. A transfer takes this long, in either direction."""
    link_gap_ms: tuple[Gaps, ...] = ()
    """None, by default."""
    max_activations: tuple[int, ...]
    """A microbatch's activations are held from the start of its F to the end of its W."""

    def __post_init__(self) -> None:
        if not self.link_gap_ms:
            object.__setattr__(self, "link_gap_ms", (_NO_GAPS,) * len(self.link_delay_ms))

    @classmethod
    def even(cls, microbatches: int, max_activations: Sequence[int]) -> Self:
        """What is assumed before anything is measured: equal operations and instant links."""
        ones = (1.0,) * len(max_activations)
        return cls(
            microbatches=microbatches,
            forward_ms=ones,
            backward_ms=ones,
            weight_ms=ones,
            link_delay_ms=(0.0,) * (len(ones) - 1),
            max_activations=tuple(max_activations),
        )

    @property
    def stages(self) -> int:
        return len(self.max_activations)

    @property
    def operations(self) -> int:
        return len(Operation) * self.stages * self.microbatches

    def with_link(self, link: int, delay_ms: float, gap_ms: Gaps = _NO_GAPS) -> Self:
        delays, gaps = list(self.link_delay_ms), list(self.link_gap_ms)
        delays[link], gaps[link] = delay_ms, gap_ms
        return replace(self, link_delay_ms=tuple(delays), link_gap_ms=tuple(gaps))

    def microbatch_ms(self, stage: int) -> float:
        return self.forward_ms[stage] + self.backward_ms[stage] + self.weight_ms[stage]


def numbered(operations: str) -> Iterator[tuple[Operation, int]]:
    """Each operation of one stage's order, with the microbatch that it works on."""
    seen = Counter[str]()
    for letter in operations:
        yield Operation(letter), seen[letter]
        seen[letter] += 1
