"""The scheduling problem, after Adaptra (arXiv 2504.19232), with a memory cap added.

Each microbatch needs three operations on each stage. A rank holds one stage or several, runs one
operation at a time, and takes a stage's microbatches in order within each kind. Sending never holds
up compute.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

Order = tuple[str, ...]
"""A plan: for each rank, its operations as a string such as "FFBWBW".

Rank r begins with stage r. If it has several, a number names the stage of the letters that follow,
as in "FF2FBWFBW0BWBW".
"""

_TOKEN = re.compile(r"([0-9]{0,4})(.)", re.DOTALL)


class Operation(str, Enum):
    FORWARD = "F"
    BACKWARD = "B"
    """The gradient of the stage's input, which the stage before is waiting for."""
    WEIGHT = "W"
    """The gradient of its weights, which nobody waits for."""

    def __str__(self) -> str:
        return self.value


class Action(NamedTuple):
    stage: int
    operation: Operation
    microbatch: int


class Gaps(NamedTuple):
    """The least time between two arrivals over a link, in each direction: what bandwidth costs.

    It is 0 under pure latency. It equals the delay on a serial link, which carries one transfer
    at a time. The directions are named for the first two stages that the link joins.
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
    """All 0 if backward passes are whole. B then does all the work, and its W follows at once."""
    link_delay_ms: tuple[float, ...]
    """Link i joins rank i and the next. A transfer takes this long, in either direction."""
    link_gap_ms: tuple[Gaps, ...] = ()
    """None, by default."""
    max_activations: tuple[int, ...]
    """For each rank. A stage holds a microbatch from the start of its F to the end of its W."""
    stage_ranks: tuple[int, ...] = ()
    """The rank of each stage, if ranks hold several."""

    def __post_init__(self) -> None:
        if not self.link_gap_ms:
            object.__setattr__(self, "link_gap_ms", (_NO_GAPS,) * len(self.link_delay_ms))
        if len(self.stage_ranks) == self.ranks:
            object.__setattr__(self, "stage_ranks", ())

    @classmethod
    def even(
        cls, microbatches: int, max_activations: Sequence[int], stage_ranks: Sequence[int] = ()
    ) -> "Problem":
        """What is assumed before anything is measured: equal operations and instant links."""
        placement = stage_ranks or range(len(max_activations))
        ones = (1.0,) * len(placement)
        return cls(
            microbatches=microbatches,
            forward_ms=ones,
            backward_ms=ones,
            weight_ms=ones,
            link_delay_ms=(0.0,) * count_links(placement),
            max_activations=tuple(max_activations),
            stage_ranks=tuple(stage_ranks),
        )

    @property
    def stages(self) -> int:
        return len(self.forward_ms)

    @property
    def ranks(self) -> int:
        return len(self.max_activations)

    @property
    def placement(self) -> Sequence[int]:
        """The rank of each stage."""
        return self.stage_ranks or range(self.ranks)

    @property
    def whole_backward(self) -> bool:
        return not any(self.weight_ms)

    @property
    def operations(self) -> int:
        """Those that a plan must place."""
        return (len(Operation) - self.whole_backward) * self.stages * self.microbatches

    def stages_on(self, rank: int) -> list[int]:
        return [stage for stage, holder in enumerate(self.placement) if holder == rank]

    def link_after(self, stage: int) -> int | None:
        """The link that leads to the next stage. None if that is on the same rank."""
        here, there = self.placement[stage : stage + 2]
        if here == there:
            return None
        return min(here, there) if abs(here - there) == 1 else self.ranks - 1

    def link_ends(self, link: int) -> tuple[int, int]:
        return link, (link + 1) % self.ranks

    def with_link(self, link: int, delay_ms: float, gap_ms: Gaps = _NO_GAPS) -> "Problem":
        delays, gaps = list(self.link_delay_ms), list(self.link_gap_ms)
        delays[link], gaps[link] = delay_ms, gap_ms
        return replace(self, link_delay_ms=tuple(delays), link_gap_ms=tuple(gaps))

    def microbatch_ms(self, stage: int) -> float:
        return self.forward_ms[stage] + self.backward_ms[stage] + self.weight_ms[stage]

    def rank_ms(self, rank: int) -> float:
        """Its work for one microbatch, on all its stages."""
        return sum(map(self.microbatch_ms, self.stages_on(rank)))

    def transfers_over(self, link: int) -> int:
        """For one microbatch, in each direction."""
        return sum(self.link_after(stage) == link for stage in range(self.stages - 1))


def count_links(placement: Sequence[int]) -> int:
    """Ranks form a chain. It is a ring if stages go on from the last rank to the first."""
    return max(placement) + any(abs(here - there) > 1 for here, there in pairwise(placement))


def actions(operations: str, rank: int) -> Iterator[Action]:
    """One rank's order, spelled out. Raises ValueError at a letter that is no operation."""
    seen: Counter[tuple[int, str]] = Counter()
    stage = rank
    for number, letter in _TOKEN.findall(operations):
        stage = int(number) if number else stage
        yield Action(stage, Operation(letter), seen[stage, letter])
        seen[stage, letter] += 1


@lru_cache(maxsize=1024)
def placement_of(order: Order) -> tuple[int, ...]:
    """The rank of each stage. Raises ValueError unless stages pass from neighbour to neighbour."""
    holders = {each.stage: rank for rank, own in enumerate(order) for each in actions(own, rank)}
    placement, ranks = tuple(holders.get(stage, -1) for stage in range(len(holders))), len(order)
    strides = {abs(here - there) for here, there in pairwise(placement)}
    if placement[:ranks] != tuple(range(ranks)) or -1 in placement or strides - {0, 1, ranks - 1}:
        raise ValueError("its stages do not pass from each rank to a neighbour, in order")
    return placement


def spell(operations: Iterable[tuple[int, str]], rank: int) -> str:
    """One rank's order, from the stage and the letters of each operation."""
    parts, current = [], rank
    for stage, letters in operations:
        parts.append(letters if stage == current else f"{stage}{letters}")
        current = stage
    return "".join(parts)


def numbered(operations: str) -> Iterator[tuple[Operation, int]]:
    """Each operation of one stage's order, with the microbatch that it works on."""
    return ((operation, microbatch) for _, operation, microbatch in actions(operations, 0))
