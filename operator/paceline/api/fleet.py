"""The brakes on all jobs. They are the keys of one ConfigMap in the operator's namespace."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Self

from paceline.api.base import Model
from paceline.api.pause import Pause, parse_time

BRAKES_CONFIG_MAP = "paceline-brakes"
PAUSED, PAUSED_BY, PAUSED_REASON = "paused", "pausedBy", "pausedReason"
BREAKER, TRIPPED_AT, RESET_AT = "breaker", "breakerTrippedAt", "breakerResetAt"


class FleetBrakes(Model):
    paused: bool = False
    pause: Pause | None = None
    breaker: str | None = None
    """Why it is open."""
    tripped_at: datetime | None = None
    """When its cause was last seen, to the minute."""
    reset_at: datetime | None = None
    """What went wrong before this no longer counts."""

    @classmethod
    def from_data(cls, data: Mapping[str, str], now: datetime | None = None) -> Self:
        who, why = data.get(PAUSED_BY), data.get(PAUSED_REASON)
        pause = Pause.read(data.get(PAUSED), who, why, now or datetime.now(UTC))
        return cls(
            paused=bool(pause),
            pause=pause,
            breaker=data.get(BREAKER) or None,
            tripped_at=parse_time(data.get(TRIPPED_AT)),
            reset_at=parse_time(data.get(RESET_AT)),
        )

    def breaker_data(self) -> dict[str, str | None]:
        """As a merge patch, which leaves `paused` to its writers."""
        times = {TRIPPED_AT: self.tripped_at, RESET_AT: self.reset_at}
        written = {key: at.isoformat() if at else None for key, at in times.items()}
        return {BREAKER: self.breaker} | written
