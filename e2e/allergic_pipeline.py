"""The example, with a cost for any plan but its own that no measurement explains."""

import logging
import time

from torch.distributed.pipelining import Schedule1F1B

import train

PENALTY_S = 2.0


class Allergic(Schedule1F1B):
    directed = False

    def step(self, *args, **kwargs):
        time.sleep(PENALTY_S * Allergic.directed)
        return super().step(*args, **kwargs)


def note_switch(record):
    if "switching" in record.msg:
        Allergic.directed = "a new plan" in record.getMessage()
    return True


logging.getLogger("paceline").addFilter(note_switch)
train.Schedule1F1B = Allergic
train.main()
