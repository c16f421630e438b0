"""A pause of one job or of all, as an annotation or a ConfigMap holds it."""

import contextlib
from datetime import UTC, datetime
from typing import Self

from paceline.api.base import Model, switched_on

_UNTIL = "until "
_LONGEST_TEXT = 200


class Pause(Model):
    by: str | None = None
    reason: str | None = None
    until: datetime | None = None

    @classmethod
    def read(
        cls, value: str | None, by: str | None, reason: str | None, now: datetime
    ) -> Self | None:
        """None unless it is in force. The end is part of the value, so that `true` has none."""
        if not switched_on(value):
            return None
        until = parse_time((value or "").removeprefix(_UNTIL))
        if until and until <= now:
            return None
        return cls(
            by=by and by[:_LONGEST_TEXT], reason=reason and reason[:_LONGEST_TEXT], until=until
        )

    @property
    def value(self) -> str:
        return f"{_UNTIL}{self.until.isoformat(timespec='seconds')}" if self.until else "true"

    @property
    def details(self) -> str:
        """To follow the word `paused`."""
        until = f" until {self.until.astimezone(UTC):%b %d %H:%M} UTC" if self.until else ""
        return f" by {self.by}" * bool(self.by) + until + f": {self.reason}" * bool(self.reason)


def parse_time(text: str | None) -> datetime | None:
    with contextlib.suppress(ValueError):
        time = datetime.fromisoformat(text or "")
        return time if time.tzinfo else time.replace(tzinfo=UTC)
    return None
