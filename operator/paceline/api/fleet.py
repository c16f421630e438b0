"""The brakes on all jobs. They are the keys of one ConfigMap in the operator's namespace."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Self

from paceline.api.base import Model, switched_on

BRAKES_CONFIG_MAP = "paceline-brakes"
PAUSED, BREAKER, TRIPPED_AT, RESET_AT = "paused", "breaker", "breakerTrippedAt", "breakerResetAt"


class FleetBrakes(Model):
    paused: bool = False
    breaker: str | None = None
    """Why it is open."""
    tripped_at: datetime | None = None
    """When its cause was last seen, to the minute."""
    reset_at: datetime | None = None
    """What went wrong before this no longer counts."""

    @classmethod
    def from_data(cls, data: Mapping[str, str]) -> Self:
        return cls(
            paused=switched_on(data.get(PAUSED)),
            breaker=data.get(BREAKER) or None,
            tripped_at=_time(data.get(TRIPPED_AT)),
            reset_at=_time(data.get(RESET_AT)),
        )

    def breaker_data(self) -> dict[str, str | None]:
        """As a merge patch, which leaves `paused` to its writers."""
        times = {TRIPPED_AT: self.tripped_at, RESET_AT: self.reset_at}
        written = {key: at.isoformat() if at else None for key, at in times.items()}
        return {BREAKER: self.breaker} | written


def _time(text: str | None) -> datetime | None:
    try:
        time = datetime.fromisoformat(text or "")
    except ValueError:
        return None
    return time if time.tzinfo else time.replace(tzinfo=UTC)
