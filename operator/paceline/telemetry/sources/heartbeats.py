"""One rank's latest steps. They are kept as plain numbers, since every turn takes a copy."""

from array import array

import numpy as np

from paceline.telemetry.nccl.operations import Floats
from paceline.wire.records import Heartbeat

KEPT_STEPS = 256
_FIELDS = 3


class StepLog:
    __slots__ = ("numbers",)

    def __init__(self, numbers: "array[float] | None" = None) -> None:
        self.numbers = numbers or array("d")
        """For each step: how many were done with it, its time, and its time in gradient sync."""

    @property
    def steps_done(self) -> int:
        return int(self.numbers[-_FIELDS]) if self.numbers else 0

    @property
    def step_ms(self) -> tuple[float, ...]:
        return tuple(self.numbers[1::_FIELDS])

    def columns(self) -> Floats:
        return np.array(self.numbers).reshape(-1, _FIELDS).T

    def add(self, heartbeat: Heartbeat) -> int:
        """Returns how many steps further the rank now is."""
        numbers, done = self.numbers, heartbeat.steps_done
        further = done - int(numbers[-_FIELDS]) if numbers else done
        if heartbeat.step_ms is None or further <= 0:
            return 0
        numbers.fromlist([done, heartbeat.step_ms, heartbeat.sync_ms or 0])
        del numbers[: -KEPT_STEPS * _FIELDS]
        return further
