"""A process's time in operations, summed by step. Its size does not grow with the operations."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from paceline.telemetry.nccl.operations import Integers, Process, Stream

UNTIMED = -1
REPORTED = "reported"
"""The cadence of steps that the training process has marked itself."""


class Sums:
    """One stream's operations. There is a row for each step and size class."""

    COLUMNS = 8

    def __init__(self, table: Integers) -> None:
        self.table = table
        self.step: Integers = table[0]
        self.size_bytes: Integers = table[1]
        """Their mean."""
        self.count: Integers = table[2]
        self.total_us: Integers = table[3]
        self.least_us: Integers = table[4]
        """The quickest one's time, scaled to the mean size. -1 if it is not known."""
        self.sample_us: Integers = table[5]
        """The time of one that every rank picks alike."""
        self.sample_ended_us: Integers = table[6]
        """When that one ended, on the host's clock. 0 if that is not logged."""
        self.most_us: Integers = table[7]


class Steps:
    COLUMNS = 9

    def __init__(self, table: Integers) -> None:
        self.table = table
        self.number: Integers = table[0]
        self.duration_us: Integers = table[1]
        """0 if unknown."""
        self.ended_us: Integers = table[2]
        self.blur_us: Integers = table[3]
        """How far off those times may be, as they come from dumps; or `UNTIMED`."""
        self.gap_us: Integers = table[4]
        """From the last step's last operation to this one's first, which is all its own work."""
        self.gap_before: Integers = table[5]
        """The sequence number of the operation that ended that gap."""
        self.busy_us: Integers = table[6]
        """The time with any operation under way. These three are 0 unless the log is verbose."""
        self.cpu_wait_us: Integers = table[7]
        """How long the process was ready to run, and had no CPU."""
        self.unlogged_percent: Integers = table[8]
        """Of its collectives, going by their sequence numbers."""


@dataclass(frozen=True)
class ProcessSums:
    cadence: str
    """What marks a step. Sums of different cadences cannot be joined."""
    steps: Steps
    streams: Mapping[Stream, Sums]


JobSums = Mapping[Process, ProcessSums]


def size_classes(size_bytes: Integers, per_doubling: int = 1) -> Integers:
    return np.asarray(np.rint(per_doubling * np.log2(np.maximum(size_bytes, 1))), np.int64)
