"""A request for fresh connections, and what the ranks have found by it."""

from dataclasses import dataclass

MAX_CANDIDATES = 16
MAX_BUDGET_MS = 60_000
MAX_DRAWS = 16
_MAX_TEXT_LENGTH = 256
_MAX_MS = 24 * 3600 * 1000
_MAX_CONNECTIONS = 1024


@dataclass(frozen=True, kw_only=True)
class Reconnection:
    """Asks each group to time fresh connections beside its present ones, and to keep the best."""

    number: int
    """The ranks draw only if it is above the last. Otherwise they keep what they have drawn."""
    groups: tuple[str, ...] = ()
    """The names of the process groups. If there are none, all that the steps use."""
    candidates: int
    """How many sets of connections a group may try."""
    budget_ms: int
    """How long training may stand still for that."""
    healthy_percent: int = 0
    """A candidate that takes this much of the present time, or less, ends the draw."""

    def __post_init__(self) -> None:
        if not 1 <= self.candidates <= MAX_CANDIDATES:
            raise ValueError(f"candidates must be from 1 to {MAX_CANDIDATES}")
        if not 1 <= self.budget_ms <= MAX_BUDGET_MS:
            raise ValueError(f"budget_ms must be from 1 to {MAX_BUDGET_MS}")
        if not 0 <= self.healthy_percent <= 100:
            raise ValueError("healthy_percent must be from 0 to 100")


@dataclass(frozen=True, kw_only=True)
class Draw:
    """How one process group's candidates have done. It is the same on all its members."""

    group: str
    present_ms: float = 0.0
    """What a sample of its traffic took on the connections that it had."""
    candidates_ms: tuple[float, ...] = ()
    """What the sample took on each candidate that was tried."""
    has_switched: bool = False
    """Whether it has moved to the quickest of them."""
    cut_short: str = ""
    """Why no more candidates were tried, if some were left and none was good enough."""

    def __post_init__(self) -> None:
        if max(len(self.group), len(self.cut_short)) > _MAX_TEXT_LENGTH:
            raise ValueError("a draw has too long a text")
        if len(self.candidates_ms) > MAX_CANDIDATES:
            raise ValueError("a draw has too many candidates")
        if not all(0 <= ms <= _MAX_MS for ms in (self.present_ms, *self.candidates_ms)):
            raise ValueError("a draw has a time out of range")


@dataclass(frozen=True, kw_only=True)
class ReconnectRecord:
    """What a rank says of fresh connections in each step."""

    obstacle: str = ""
    """Why it cannot draw any, or why they would take the same paths as the old."""
    connections_a_link: int = 1
    """How many of the job's connections join two neighbours. Each is hashed by itself."""
    number: int = 0
    """That of the last request that it has answered."""
    stall_ms: float = 0.0
    """How long training stood still for that."""
    draws: tuple[Draw, ...] = ()

    def __post_init__(self) -> None:
        is_sound = (
            len(self.obstacle) <= _MAX_TEXT_LENGTH
            and 1 <= self.connections_a_link <= _MAX_CONNECTIONS
            and 0 <= self.stall_ms <= _MAX_MS
            and len(self.draws) <= MAX_DRAWS
        )
        if not is_sound:
            raise ValueError("a record of draws has a text, a count or a time out of range")


NO_DRAWS = ReconnectRecord()
