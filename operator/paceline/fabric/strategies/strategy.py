"""What a Fabric's plan needs to know of a strategy."""

from dataclasses import dataclass
from typing import Protocol

from paceline.fabric.signs import Sign


@dataclass(frozen=True)
class Choices:
    """What the flows that meet a fault have to choose from."""

    paths: int
    healthy: int
    flows: int | None
    """The most large flows that one node sends or receives. None if no agent can see any."""


class Strategy(Protocol):
    minds_marks: bool

    def weight(self, sign: Sign, choices: Choices, present: int) -> int:
        """The percentage of its usual share for a bad path that has `present` now."""

    def returning(self, weight: int) -> int:
        """The next step up, for a path that has stayed healthy."""
