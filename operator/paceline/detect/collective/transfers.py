"""Measures which transfers are slow, by how much, and in what way."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from paceline.api.diagnosis import Loss
from paceline.detect.collective.faults import Span
from paceline.detect.collective.late import describe
from paceline.detect.collective.reference import Reference
from paceline.detect.collective.series import typical, zeroed
from paceline.telemetry.nccl.operations import Floats
from paceline.telemetry.nccl.timeline import OperationSeries, Timeline

_WORTH_NAMING = 0.2
"""Of the worst group's extra time."""
_CLEARLY_SLOWER = 0.1
_SIZES_APART = 4


@dataclass(frozen=True)
class Slowed:
    series: OperationSeries
    healthy_ms: float
    extra_ms: float
    members_extra_ms: Floats
    at_onset_ms: Floats
    """The same, in the fault's first step alone."""
    finishes_later_ms: Floats
    """Than outside the fault, so that clock differences drop out."""
    whole: bool


@dataclass(frozen=True)
class Group:
    """A communicator, or the transfers from one rank to another."""

    slowed: list[Slowed]
    hosts: frozenset[str]

    @property
    def extra_ms(self) -> float:
        return sum(slowed.extra_ms for slowed in self.slowed)

    @property
    def worst(self) -> Slowed:
        return max(self.slowed, key=lambda slowed: slowed.extra_ms)

    @property
    def is_p2p(self) -> bool:
        return self.slowed[0].series.is_p2p

    @property
    def may_be_waiting(self) -> bool:
        """A wait for a rank with no log shows in one operation. A slow link shows in them all."""
        risen = [s for s in self.slowed if s.extra_ms > self.worst.extra_ms / 8]
        return not self.worst.whole and len(risen) < 2


def slow_transfer_ms(timeline: Timeline, reference: Reference) -> Floats:
    """By step, the most that any process's transfers took beyond their healthy time."""
    extra = np.zeros((len(timeline.processes), len(timeline.steps)), np.float32)
    for series, healthy_ms in zip(timeline.series, reference.transfer_ms, strict=True):
        extra[series.members] += zeroed(series.transfer_ms - healthy_ms)
    return np.asarray(extra.max(axis=0))


def slow_groups(timeline: Timeline, reference: Reference, span: Span) -> list[Group]:
    by_group = defaultdict(list)
    for number, series in enumerate(timeline.series):
        healthy_ms = reference.transfer_ms[number]
        extra_ms = float(typical(series.transfer_ms[span.columns])) - healthy_ms
        if not np.isnan(extra_ms):
            members = series.time_ms[:, span.columns] - reference.time_ms[number][:, None]
            whole = bool(typical(series.whole[span.columns]) > 0.5)
            direction = series.members[0] if series.is_p2p else None
            later_ms = _finishes_later_ms(series, span)
            slowed = Slowed(
                series, healthy_ms, extra_ms, typical(members), members[:, 0], later_ms, whole
            )
            by_group[series.group, direction].append(slowed)

    groups = [
        Group(slowed, frozenset(timeline.processes[m].host for m in slowed[0].series.members))
        for slowed in by_group.values()
        if sum(s.extra_ms for s in slowed) > _CLEARLY_SLOWER * sum(s.healthy_ms for s in slowed)
    ]
    worst_ms = max((group.extra_ms for group in groups), default=0)
    worst_p2p_ms = max((group.extra_ms for group in groups if group.is_p2p), default=0)

    def worth_naming(group: Group) -> bool:
        if not group.is_p2p:
            return group.extra_ms >= _WORTH_NAMING * worst_ms
        # A transfer names its link for sure, so it counts where a ring shows far more. But it holds
        # up the transfers that share its kernel, so it must be near the worst of them.
        beyond_noise = min(_WORTH_NAMING * worst_ms, max(worst_ms / 20, group.worst.healthy_ms))
        return group.extra_ms >= max(beyond_noise, worst_p2p_ms / 3)

    return list(filter(worth_naming, groups))


def _finishes_later_ms(series: OperationSeries, span: Span) -> Floats:
    outside = series.finish_ms.copy()
    outside[:, span.columns] = np.nan
    return (typical(series.finish_ms[:, span.columns]) - typical(outside)) * series.per_step


def loss_in(groups: list[Group]) -> Loss | None:
    """Added latency costs every operation alike, and lost bandwidth costs by the byte."""
    for group in sorted(groups, key=lambda group: -group.extra_ms):
        alike = [s for s in group.slowed if s.series.operation == group.worst.series.operation]
        small, *_, large = sorted(alike * 2, key=lambda slowed: slowed.series.size_bytes)
        if large.series.size_bytes >= _SIZES_APART * max(1, small.series.size_bytes):
            each_small, each_large = (s.extra_ms / s.series.per_step for s in (small, large))
            return Loss.LATENCY if each_small > each_large / 2 else Loss.BANDWIDTH
    return None


def evidence_of(groups: list[Group]) -> str:
    worst = max(groups, key=lambda group: (group.is_p2p, group.extra_ms)).worst
    healthy, extra = (ms / worst.series.per_step for ms in (worst.healthy_ms, worst.extra_ms))
    who = "" if worst.series.is_p2p else " even on its quickest rank"
    return (
        f"{describe(worst.series)} takes {healthy + extra:.1f} ms{who}, "
        f"against {healthy:.1f} ms when healthy"
    )
