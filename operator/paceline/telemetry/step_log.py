"""One rank's latest steps. They are kept as plain numbers, since every turn takes a copy."""

from array import array
from collections.abc import Iterable

import numpy as np

from paceline.telemetry.nccl.operations import Floats
from paceline.wire.records import Pulse

KEPT_STEPS = 256
_FIELDS = 3


class StepLog:
    def __init__(self, numbers: Iterable[float] = ()) -> None:
        self.numbers = array("d", numbers)
        """For each step: how many were done with it, its time, and its time in gradient sync."""

    @property
    def steps_done(self) -> int:
        return int(self.numbers[-_FIELDS]) if self.numbers else 0

    @property
    def step_ms(self) -> tuple[float, ...]:
        return tuple(self.numbers[1::_FIELDS])

    def columns(self) -> Floats:
        return np.array(self.numbers).reshape(-1, _FIELDS).T

    def add(self, pulse: Pulse) -> int:
        """Returns how many steps further the rank now is."""
        if pulse.step_ms is None or (further := pulse.steps_done - self.steps_done) <= 0:
            return 0
        self.numbers.extend((pulse.steps_done, pulse.step_ms, pulse.sync_ms or 0))
        del self.numbers[: -KEPT_STEPS * _FIELDS]
        return further
