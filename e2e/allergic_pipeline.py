"""The example, with a cost for any plan but its own that no measurement explains."""

import logging
import time

import train
from paceline_torch import AdaptiveSchedule

PENALTY_S = 1.0


class Allergic(AdaptiveSchedule):
    directed = False

    def step(self, *args, **kwargs):
        time.sleep(PENALTY_S * Allergic.directed)
        return super().step(*args, **kwargs)


def note_switch(record):
    if "switching" in record.msg:
        Allergic.directed = "our own" not in record.getMessage()
    return True


logging.getLogger("paceline").addFilter(note_switch)
train.AdaptiveSchedule = Allergic
train.main()
