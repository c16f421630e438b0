"""How long a job's latest steps have waited in each of its process groups."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median

from paceline.telemetry.sources.heartbeats import Heartbeats
from paceline.telemetry.sum_log import SumLog
from paceline.wire.links import Use
from paceline.wire.records import TRANSFERS

STEPS_COMPARED = 3

_NEVER_ON_A_TREE = "all_gather", "reduce_scatter", "broadcast", "all_to_all"


@dataclass(frozen=True)
class GroupWaits:
    """A group's member that comes last waits for nobody. So the least wait is the network's."""

    heartbeats: Heartbeats = field(default_factory=Heartbeats)
    _least_ms: dict[tuple[str, Use], float | None] = field(default_factory=dict, init=False)

    def least_ms(self, group: str, use: Use) -> float | None:
        """In a step, in the operations that take such links. None if too few steps are timed."""
        if (group, use) not in self._least_ms:
            logs = self._members.get(group, {}).values()
            waits_ms = (_usual_wait_ms(log, group, use) for log in logs)
            known_ms = [ms for ms in waits_ms if ms is not None]
            self._least_ms[group, use] = min(known_ms, default=None)
        return self._least_ms[group, use]

    @cached_property
    def least_stall_ms(self) -> float | None:
        """How long even the busiest rank has not computed in its last step, for any reason."""
        stalls_ms = (received.heartbeat.stall_ms for received in self.heartbeats.latest)
        return min((ms for ms in stalls_ms if ms is not None), default=None)

    @property
    def groups_across_pods(self) -> list[str]:
        pod_of = {each.heartbeat.rank: each.host.pod for each in self.heartbeats.latest}
        return [
            group
            for group, members in self._members.items()
            if len({pod_of.get(rank) for rank in members}) > 1
        ]

    @cached_property
    def _members(self) -> dict[str, dict[int, SumLog]]:
        """For each group, the log of each rank that has waited in it."""
        members = defaultdict[str, dict[int, SumLog]](dict)
        for rank, log in self.heartbeats.by_rank.items():
            for stream in log.streams:
                members[stream.communicator][rank] = log
        return dict(members)


def _usual_wait_ms(log: SumLog, group: str, use: Use) -> float | None:
    by_step = Counter[int]()
    for stream, sums in log.sums().streams.items():
        counts = stream.communicator == group and _takes(stream.operation, use)
        steps, totals_us = sums.step[-STEPS_COMPARED:], sums.total_us[-STEPS_COMPARED:]
        for step, total_us in zip(steps.tolist(), totals_us.tolist(), strict=True):
            by_step[step] += total_us if counts else 0
    if len(by_step) < STEPS_COMPARED:
        return None
    return median(by_step[step] for step in sorted(by_step)[-STEPS_COMPARED:]) / 1000


def _takes(operation: str, use: Use) -> bool:
    if use == "transfers" or operation == TRANSFERS:
        return use == "transfers" and operation == TRANSFERS
    return use == "ring" or operation not in _NEVER_ON_A_TREE
