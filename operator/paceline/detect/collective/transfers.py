"""Measures which transfers are slow, by how much, and in what way.

An operation's last rank to arrive waits for nobody, so the quickest rank's time is the transfer.
That holds only if every rank has a log.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from paceline.api.diagnosis import Loss
from paceline.detect.collective.faults import Span, describe
from paceline.detect.collective.reference import COMPARABLE_STEPS, Reference
from paceline.detect.collective.series import bridged, noise, reference_error, typical, zeroed
from paceline.telemetry.nccl.operations import Flags, Floats
from paceline.telemetry.timeline import OperationSeries, Timeline

_WORTH_NAMING = 0.2
"""Of the worst group's extra time."""
_CLEARLY_SLOWER = 0.1
_SIZES_APART = 4
# Times the usual for their kind. Transfers share kernels in ways that differ from stage to stage.
_ODD_COLLECTIVE, _ODD_TRANSFER = 1.5, 5.0


@dataclass(frozen=True)
class Transfers:
    series: OperationSeries
    ms: Floats
    """By step."""
    least_ms: Floats
    """The same, going by each step's quickest operation."""


@dataclass(frozen=True)
class Slowed:
    series: OperationSeries
    healthy_ms: float
    extra_ms: float
    least_extra_ms: float


@dataclass(frozen=True)
class SlowGroup:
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


def measure_transfers(timeline: Timeline, reference: Reference) -> list[Transfers]:
    measured = []
    for series in timeline.series:
        if series.whole:
            # Where records are lost, those that are kept may all be ones that waited.
            gaps = np.where(timeline.lossy[series.members], np.nan, 0)
            time_ms, least_ms = (
                bridged(series.time_ms + gaps),
                bridged(series.least_ms + gaps).min(axis=0),
            )
            if series.is_p2p and not timeline.exchanges_with_many(series.members[0]):
                least_ms = np.maximum(least_ms, zeroed(_timed(series, reference.best)))
            # In a step, each end of a link waits for the other at some time.
            measured.append(
                Transfers(series, least_ms if series.is_p2p else time_ms.min(axis=0), least_ms)
            )
    return [each for each in measured if not np.isnan(each.ms[reference.best]).all()]


def _timed(series: OperationSeries, best: Flags) -> Floats:
    """A send that fits in the buffers returns at once, so only timestamps show its transfer.

    The hosts' clocks may differ, so the best steps' transfers are taken as the zero.
    """
    sending, receiving = series.sample_ms
    since_send_began = sending + series.sample_ended_ms[1]
    since_send_began -= typical(since_send_began[best])
    return np.asarray(np.minimum(receiving, since_send_began) * series.per_step)


def extra_transfer_ms(timeline: Timeline, transfers: list[Transfers], best: Flags) -> Floats:
    """By step, the most that any process's transfers took beyond their time in the best steps."""
    extra = np.zeros((len(timeline.processes), len(timeline.steps)))
    for each in transfers:
        extra[each.series.members] += zeroed(each.ms - typical(each.ms[best]))
    most = extra.max(axis=0)
    return np.asarray(most - typical(most[best]))  # among many, some are always slower


def slower_than_before(transfers: list[Transfers], span: Span, before: Flags) -> list[Slowed]:
    def rise(values: Floats) -> float:
        during, usual = values[span.columns], values[before]
        ms = float(typical(during) - typical(usual))
        # Among hundreds of series, some rise by chance.
        return (
            0 if abs(ms) < reference_error(2 * noise(usual[~np.isnan(usual)]), len(during)) else ms
        )

    return [
        Slowed(t.series, float(typical(t.ms[before])), rise(t.ms), rise(t.least_ms))
        for t in transfers
    ]


def slower_than_their_like(transfers: list[Transfers], best: Flags) -> list[Slowed]:
    """Communicators of one shape should be equally quick."""
    by_kind = defaultdict(list)
    for each in transfers:
        if np.isfinite(each.least_ms[best]).sum() >= COMPARABLE_STEPS:
            by_kind[each.series.kind].append(
                (each.series, float(typical(each.least_ms[best])) / each.series.per_step)
            )
    slowed = []
    for like in by_kind.values():
        usual_ms = float(typical(np.array([ms for _, ms in like])))
        for series, ms in like:
            if ms > usual_ms * (_ODD_TRANSFER if series.is_p2p else _ODD_COLLECTIVE):
                extra_ms = (ms - usual_ms) * series.per_step
                slowed.append(Slowed(series, usual_ms * series.per_step, extra_ms, extra_ms))
    return slowed


def slow_groups(timeline: Timeline, slowed: list[Slowed]) -> list[SlowGroup]:
    by_group: Mapping[object, list[Slowed]] = defaultdict(list)
    for each in slowed:
        if not np.isnan(each.extra_ms):
            by_group[each.series.group, each.series.is_p2p and each.series.members[0]].append(each)
    # A slow network slows every operation, where ranks that take turns at being late slow some.
    groups = [
        SlowGroup(own, frozenset(timeline.processes[m].host for m in own[0].series.members))
        for own in by_group.values()
        if (extra_ms := sum(s.extra_ms for s in own))
        > _CLEARLY_SLOWER * sum(s.healthy_ms for s in own)
        and not sum(s.least_extra_ms for s in own) < extra_ms / 4
    ]
    worst_ms = max((group.extra_ms for group in groups), default=0)
    worst_p2p_ms = max((group.extra_ms for group in groups if group.is_p2p), default=0)

    def worth_naming(group: SlowGroup) -> bool:
        if not group.is_p2p:
            return group.extra_ms >= _WORTH_NAMING * worst_ms
        # A transfer names its link for sure, so it counts where a ring shows far more. But it holds
        # up the transfers that share its kernel, so it must be near the worst of them.
        beyond_noise = min(_WORTH_NAMING * worst_ms, max(worst_ms / 20, group.worst.healthy_ms))
        return group.extra_ms >= max(beyond_noise, worst_p2p_ms / 3)

    return list(filter(worth_naming, groups))


def loss_in(groups: list[SlowGroup]) -> Loss | None:
    """Added latency costs every operation alike, and lost bandwidth costs by the byte."""
    for group in sorted(groups, key=lambda group: -group.extra_ms):
        alike = [s for s in group.slowed if s.series.operation == group.worst.series.operation]
        small, *_, large = sorted(alike * 2, key=lambda slowed: slowed.series.size_bytes)
        if large.series.size_bytes >= _SIZES_APART * max(1, small.series.size_bytes):
            each_small, each_large = (s.extra_ms / s.series.per_step for s in (small, large))
            return Loss.LATENCY if each_small > each_large / 2 else Loss.BANDWIDTH
    return None


def evidence_of(groups: list[SlowGroup]) -> str:
    worst = max(groups, key=lambda group: (group.is_p2p, group.extra_ms)).worst
    healthy, extra = (ms / worst.series.per_step for ms in (worst.healthy_ms, worst.extra_ms))
    who = "" if worst.series.is_p2p else " even on its quickest rank"
    return (
        f"{describe(worst.series)} takes {healthy + extra:.1f} ms{who}, "
        f"against {healthy:.1f} ms when healthy"
    )
