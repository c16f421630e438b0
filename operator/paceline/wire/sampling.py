"""Picks the steps that are worth their detail, where detail is costly.

Every rank sees about the same step times, so all pick about the same steps without a word.
"""

from collections import deque
from statistics import median

STRIDE, STEPS_AFTER_A_MOVE = 8, 26
LARGE_JOB_RANKS, LARGE_JOB_STRIDE = 256, 64
"""From this size on, agents report only the steps that are picked."""
_MOVE, _REMEMBERED = 0.04, 15


class StepSampler:
    """One step in a stride while the pace is steady, and every step for a while once it moves."""

    def __init__(self, stride: int = STRIDE) -> None:
        self._stride = stride
        self._recent_ms = deque[float](maxlen=_REMEMBERED)
        self._odd_steps, self._detailed_steps = 0, float(STEPS_AFTER_A_MOVE)
        self._detailed_ms = 0.0
        """The usual step when detail was last wanted."""
        self.least_stride = 1
        """As many detailed steps are then picked, from a longer stretch."""

    @property
    def is_alert(self) -> bool:
        return self._detailed_steps > 0

    def note(self, step_ms: float) -> None:
        usual_ms = median(self._recent_ms or [step_ms])
        self._recent_ms.append(step_ms)
        self._odd_steps = self._odd_steps + 1 if abs(step_ms - usual_ms) > _MOVE * usual_ms else 0
        self._detailed_steps -= 1 / self.least_stride
        if self.is_alert:
            self._detailed_ms = usual_ms
        has_crept = abs(usual_ms - self._detailed_ms) > 2 * _MOVE * self._detailed_ms
        if self._odd_steps > 1 or has_crept:  # one odd step alone is a pause
            self.stay_alert()

    def stay_alert(self) -> None:
        self._detailed_steps = STEPS_AFTER_A_MOVE

    def wants(self, step: int) -> bool:
        return step % (self.least_stride if self.is_alert else self._stride) == 0
