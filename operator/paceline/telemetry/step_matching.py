"""Checks that the ranks of a job give one step the same number.

Ranks are compared step by step. One whose count has drifted would be compared with what its peers
did at another time, and could be blamed for their waits. So each step comes with its position in
the rank's process groups, which the members share. Ranks mend their counts within seconds.
"""

from typing import Any

from paceline.wire.records import Heartbeat

_POSITIONS_KEPT = 64
"""For each group. Reports of one step arrive within far fewer steps of each other."""
_MOST_GROUPS = 2**14
_STEPS_TO_RECOVER = 3


class StepMatching:
    def __init__(self) -> None:
        self._numbers: dict[str, dict[int, int]] = {}
        """For each group, and each count of its collectives, the step said to end there."""
        self._last_step = -1
        self._last_disputed: int | None = None
        """The highest number that any rank had given when two last disagreed."""

    @property
    def is_unmatched(self) -> bool:
        disputed = self._last_disputed
        return disputed is not None and self._last_step <= disputed + _STEPS_TO_RECOVER

    def accepts(self, heartbeat: Heartbeat) -> bool:
        """False if its step shows that the steps reported so far must not be compared."""
        number = heartbeat.steps_done - 1
        self._last_step = max(self._last_step, number)
        agrees = True
        for group, collectives in heartbeat.positions:
            if group not in self._numbers and len(self._numbers) >= _MOST_GROUPS:
                del self._numbers[next(iter(self._numbers))]
            numbers = self._numbers.setdefault(group, {})
            agrees &= numbers.setdefault(collectives, number) == number
            if len(numbers) > _POSITIONS_KEPT:
                del numbers[next(iter(numbers))]
        if not agrees:
            self._last_disputed = self._last_step
        return agrees

    def dump(self) -> dict[str, Any]:
        return {
            "numbers": {group: list(numbers.items()) for group, numbers in self._numbers.items()},
            "last_step": self._last_step,
            "last_disputed": self._last_disputed,
        }

    @classmethod
    def load(cls, fields: dict[str, Any]) -> "StepMatching":
        matching = cls()
        matching._numbers = {group: dict(pairs) for group, pairs in fields["numbers"].items()}
        matching._last_step = fields["last_step"]
        matching._last_disputed = fields["last_disputed"]
        return matching
