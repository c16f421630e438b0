"""Joins the tests for late ranks and slow transfers. Every fault must be paid for in step time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from paceline.api.diagnosis import FindingKind, Trait
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.collective.faults import Fault, Span, describe
from paceline.detect.collective.late import late_faults, late_processes
from paceline.detect.collective.network import EdgeFinder, network_faults
from paceline.detect.collective.peer_comparison import always_late
from paceline.detect.collective.reference import COMPARABLE_STEPS, Reference, learn_reference
from paceline.detect.collective.ring import slow_edge
from paceline.detect.collective.series import (
    episodes,
    flags_of,
    noise,
    reference_error,
    rolling,
    typical,
)
from paceline.detect.collective.traits import find_traits
from paceline.detect.collective.transfers import (
    Transfers,
    extra_transfer_ms,
    measure_transfers,
    slow_groups,
    slower_than_before,
    slower_than_their_like,
)
from paceline.telemetry.nccl.operations import Flags, Floats
from paceline.telemetry.timeline import Timeline

LEAST_STEPS = 6
_START_UP_STEPS, _WARM_UP_STEPS = 2, 20
_LEAST_STEPS_IF_SLOW_FROM_START = 10
# A slow link lets ranks finish unevenly, so a share of its cost may pass for a late rank.
# The share is larger where the waits that make up for it, in Send and Recv, are not logged.
_SKEW_SHARE, _UNLOGGED_SKEW_SHARE = 0.045, 0.18
# A finding opens at the policy's threshold in waits, and the clock must confirm this much of it.
_CONFIRMED = 0.7
_TIMES_IF_BRIDGED = _GRAVER = 3


@dataclass(frozen=True)
class Verdict:
    faults: list[Fault]
    healthy_step_ms: float
    doubt_ms: float
    """How far that may be off."""
    noise_ms: float
    """How much a step's time varies."""
    traits: frozenset[Trait]
    steps_ms: Floats
    waits_ms: Floats
    """By process and step."""


def find_faults(
    timeline: Timeline, policy: StragglerPolicySpec, whole_steps: bool = True
) -> Verdict:
    """Every fault in the timeline, ended or not, by start.

    Ranks drift apart within a step. So they are compared with one another, and not only with their
    own past, only if the timeline's steps are sure to be whole ones.
    """
    share = policy.slowdown_share
    reference = learn_reference(timeline, share)
    transfers = measure_transfers(timeline, reference)
    persistence = policy.persistence.steps + 1  # the first is often slow only in part

    constant: list[Fault] = []
    if whole_steps:
        constant = late_faults(timeline, list(always_late(timeline, reference, share)))
        constant = constant or list(_always_slow(timeline, reference, transfers, share))
    healthy_ms = max(
        reference.step_ms - max((f.cost_ms for f in constant), default=0), reference.step_ms / 20
    )
    tolerated = np.full(len(timeline.steps), share * reference.step_ms)

    extra = extra_transfer_ms(timeline, transfers, reference.best)
    skew = _SKEW_SHARE if any(s.is_p2p for s in timeline.series) else _UNLOGGED_SKEW_SHARE
    threshold = tolerated + skew * np.maximum(np.maximum(extra, reference.everyones_ms), 0)
    late = late_faults(
        timeline,
        list(late_processes(timeline, reference, threshold, persistence, extra > tolerated)),
    )
    slow = list(_slowed(timeline, reference, transfers, extra, late, tolerated, persistence))
    late = [fault for fault in late if not any(_sends_over(fault, link) for link in slow)]
    waiting = _all_waiting(timeline, reference, [*late, *slow], tolerated, persistence)

    faults = []
    for fault in *constant, *late, *slow, *waiting:
        assert fault.span
        first, last = timeline.steps[[fault.span.start, fault.span.stop - 1]]
        ended = len(timeline.steps) - fault.span.stop >= policy.persistence.steps
        too_soon = _WARM_UP_STEPS if ended else _LEAST_STEPS_IF_SLOW_FROM_START
        warming_up = first <= _START_UP_STEPS and last < too_soon
        if fault.cost_ms >= _CONFIRMED * share * healthy_ms > 0 and not warming_up:
            faults.append(replace(fault, ended=ended))
    faults.sort(key=lambda fault: fault.span.start if fault.span else 0)
    doubt_ms = reference_error(noise(reference.steps_ms[reference.best]), int(reference.best.sum()))
    healthy = ~flags_of((fault.span for fault in faults if fault.span), len(timeline.steps))
    return Verdict(
        faults=faults,
        healthy_step_ms=healthy_ms,
        doubt_ms=doubt_ms,
        noise_ms=noise(reference.steps_ms),
        traits=frozenset(find_traits(timeline, reference, healthy, share)),
        steps_ms=reference.steps_ms,
        waits_ms=reference.waits_ms,
    )


def _sends_over(late: Fault, link: Fault) -> bool:
    """A slow link's sender may wait where nothing is logged, and looks late to its receiver."""
    during = late.span and link.span and late.span.overlaps(link.span)
    sender = len(link.hosts) == 2 and not link.likely and late.hosts == link.hosts[:1]
    return bool(during and link.cost_ms >= late.cost_ms / 2 and (sender or not late.hosts))


def _slowed(
    timeline: Timeline,
    reference: Reference,
    transfers: list[Transfers],
    extra: Floats,
    late: list[Fault],
    tolerated: Floats,
    persistence: int,
) -> Iterator[Fault]:
    # The quickest rank's time understates a slow link. The job's own loss counts, if all wait.
    waits = reference.waits_ms
    lost = np.minimum(reference.steps_ms - reference.step_ms, 2 * reference.everyones_ms)
    steady = rolling(np.pad(extra, 2, mode="reflect"), 5, 0.5)
    signal = np.maximum(extra, np.minimum(lost, 4 * np.maximum(extra, steady)))
    for fault in late:
        assert fault.span
        signal[fault.span.columns] = extra[fault.span.columns] - _SKEW_SHARE * fault.cost_ms
    steps = persistence
    if timeline.has_gaps:  # then one step's times stand in for many
        steps = _TIMES_IF_BRIDGED * max(persistence, 2 * reference.blurred_steps)
    learned_from = int(reference.best.sum())
    spans = list(episodes(signal, tolerated, noise(extra), steps, learned_from=learned_from))
    include_waiting = any(
        each.series.is_wait or timeline.exchanges_with_many(each.series.members[0])
        for each in transfers
    )
    for span in spans:
        before = reference.before(span, flags_of(spans, len(signal)))
        lately = _since_it_worsened(span, signal, persistence)
        during, lost_ms = flags_of([lately], len(signal)), reference.lost_ms(lately, before)
        cost_ms = min(lost_ms, float(typical(signal[lately.columns])))
        if include_waiting:  # then they grow behind a late rank too, but not on that rank
            cost_ms *= (typical(waits[:, during]) - typical(waits[:, before])).min() >= lost_ms / 2
        if cost_ms:
            groups = slow_groups(timeline, slower_than_before(transfers, lately, before))
            yield from network_faults(
                timeline, groups, _edge_finder(timeline, during, before), span, cost_ms
            )


def _since_it_worsened(span: Span, signal: Floats, persistence: int) -> Span:
    """A mild fault that has lasted long must not hide a grave one that has joined it."""
    values = signal[span.columns]
    grave_steps = int(np.cumprod(values[::-1] > _GRAVER * typical(values)).sum())
    return Span(span.stop - grave_steps, span.stop) if grave_steps >= persistence else span


def _always_slow(
    timeline: Timeline, reference: Reference, transfers: list[Transfers], share: float
) -> Iterator[Fault]:
    """No clock can confirm these, and transfers may overlap compute. So they must be glaring."""
    best, span, least_ms = (
        reference.best,
        Span(0, len(reference.best)),
        2 * share * reference.step_ms,
    )
    groups = slow_groups(timeline, slower_than_their_like(transfers, best))
    if (extra_ms := max((group.extra_ms for group in groups), default=0)) >= least_ms:
        cost_ms = min(extra_ms, 0.95 * reference.step_ms)
        yield from network_faults(
            timeline, groups, _edge_finder(timeline, best, None), span, cost_ms
        )
        return
    # A ring with none of its kind still shows a slow link, if one operation ends far apart.
    for each in transfers if best.sum() >= COMPARABLE_STEPS else ():
        series = each.series
        edge = slow_edge(timeline, [series], best, None) if series.nodes > 2 else None
        if (
            edge
            and np.minimum(edge.spread_ms / series.per_step, typical(each.least_ms[best]))
            >= least_ms
        ):
            yield Fault(
                kind=FindingKind.NETWORK,
                processes=(timeline.processes[edge.sender], timeline.processes[edge.receiver]),
                likely=True,
                span=span,
                cost_ms=edge.spread_ms,
                evidence=f"{describe(series)} takes this link's receiver {edge.spread_ms:.1f} ms "
                "a step longer than the ring's quickest rank",
            )
            return


def _all_waiting(
    timeline: Timeline,
    reference: Reference,
    known: list[Fault],
    tolerated: Floats,
    persistence: int,
) -> Iterator[Fault]:
    """Plain logs time no buffered send. But then every rank waits, and none is late."""
    if not (
        any(series.is_p2p for series in timeline.series)
        and all(series.whole for series in timeline.series)
    ):
        return
    # With no clock, a step's length is itself taken from the usual rank's waits.
    least = (
        reference.everyones_ms if timeline.tells_time else reference.steps_ms - reference.step_ms
    )
    for span in episodes(
        least, tolerated, noise(least), persistence, learned_from=int(reference.best.sum())
    ):
        lost_ms, least_ms = (
            reference.lost_ms(span, reference.before(span)),
            float(typical(least[span.columns])),
        )
        if least_ms >= lost_ms / 2 and not any(
            fault.span and fault.span.overlaps(span) for fault in known
        ):
            evidence = f"ranks wait {least_ms:.0f} ms longer a step, and none is late"
            yield Fault(
                kind=FindingKind.NETWORK,
                span=span,
                cost_ms=min(lost_ms, least_ms),
                evidence=evidence,
            )


def _edge_finder(timeline: Timeline, during: Flags, before: Flags | None) -> EdgeFinder:
    return lambda group: slow_edge(
        timeline, [slowed.series for slowed in group.slowed], during, before
    )
