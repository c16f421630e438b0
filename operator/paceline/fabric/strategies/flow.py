"""Flow, after Hopper: for a few large flows, of which the slowest sets the pace.

A lower weight would only make it less likely that a flow is on the bad path. So a path is drained
or left alone, whichever lets the slowest flow finish sooner.
"""

from math import ceil

from paceline.api.paths import FULL_WEIGHT
from paceline.fabric.signs import Sign
from paceline.fabric.strategies.strategy import Choices

CLEARLY_BETTER = 0.8
"""A move must promise to finish in this share of the time."""
_FIRST_STEP = 25


class Flow:
    minds_marks = False  # a large flow makes them wherever it goes

    def weight(self, sign: Sign, choices: Choices, present: int) -> int:
        if sign.speed == 0 or present < FULL_WEIGHT:
            return 0
        flows = choices.flows or 1
        time_if_kept = ceil(flows / choices.paths) / sign.speed
        time_if_drained = ceil(flows / max(1, choices.healthy))
        return 0 if time_if_drained <= CLEARLY_BETTER * time_if_kept else FULL_WEIGHT

    def returning(self, weight: int) -> int:
        return min(FULL_WEIGHT, max(_FIRST_STEP, 2 * weight))
