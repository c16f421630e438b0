"""A request for fresh connections, and what the ranks have found."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class Reconnection:
    candidates: int
    """How many sets of connections to try at most."""
    budget_ms: int
    """How long training may stand still for that."""


class Draw(NamedTuple):
    """How one process group's candidates have done beside its own connections."""

    group: str
    own_ms: float
    candidates_ms: tuple[float, ...]
    has_switched: bool
