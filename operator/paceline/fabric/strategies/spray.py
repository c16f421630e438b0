"""Spray, after STrack: for many flows, or packets sprayed over all paths.

Every path then carries traffic in proportion to its weight: its capacity, less a penalty for marks
and loss. The penalty decays once they stop.

For a few large flows a weight is only a chance of being on the bad path, so they get Flow's rule.
"""

from math import ceil

from paceline.api.paths import FULL_WEIGHT
from paceline.fabric.signs import Sign
from paceline.fabric.strategies.flow import Flow
from paceline.fabric.strategies.strategy import Choices

_MANY_FLOWS_A_PATH = 4
# Below this speed, draining beats equal shares whatever the traffic is, even with two paths.
_ALWAYS_WORTH_DRAINING = 0.5
_MARKS_A_LOSS_IS_WORTH = 10
_MOST_PENALTY, _DECAY, _FORGIVEN = 0.95, 0.7, 10
# A weight is moved only by more than the noise in a few hundred probes.
_SAME_RATIO, _SAME_POINTS = 1.5, 5


class Spray:
    minds_marks = True

    def weight(self, sign: Sign, choices: Choices, present: int) -> int:
        if choices.flows and choices.flows < _MANY_FLOWS_A_PATH * choices.paths:
            # Marks may cost nothing, so only a drain that costs nothing answers them.
            has_room = ceil(choices.flows / choices.paths) * choices.healthy >= choices.flows
            return 0 if sign.marks and has_room else Flow().weight(sign, choices, present)
        if not sign.capacity or (not choices.flows and sign.speed < _ALWAYS_WORTH_DRAINING):
            return 0
        penalty = min(_MOST_PENALTY, sign.marks + _MARKS_A_LOSS_IS_WORTH * sign.loss)
        weight = max(1, round(FULL_WEIGHT * sign.capacity * (1 - penalty)))
        low, high = sorted((weight, present))
        close = high <= max(_SAME_RATIO * low, low + _SAME_POINTS)
        return present if close and 0 < present < FULL_WEIGHT else weight

    def returning(self, weight: int) -> int:
        penalty = round(_DECAY * (FULL_WEIGHT - weight))
        return FULL_WEIGHT - penalty if penalty > _FORGIVEN else FULL_WEIGHT
