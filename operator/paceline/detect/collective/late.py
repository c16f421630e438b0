"""Finds the ranks whose own time has grown, and that others are seen to wait for.

Waiting that overlaps compute shows in full and costs nothing. So waits say who is late, and only
the clock says whether that matters.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from paceline.api.diagnosis import FindingKind
from paceline.detect.collective.faults import Fault, Span, describe
from paceline.detect.collective.reference import Reference
from paceline.detect.collective.series import (
    episodes,
    flags_of,
    noise,
    ranked,
    rolling,
    typical,
    zeroed,
)
from paceline.telemetry.nccl.operations import Flags, Floats, Integers, Process
from paceline.telemetry.timeline import Group, OperationSeries, Timeline

_OWN_SHARE = 0.4
"""Of its cost, by which a culprit's own time must have grown."""
_SMALL_SHARE, _SIGMAS_IF_SMALL = 0.4, 4
"""Plain logs put long waits in the wrong steps. So a small share of the loss must stand far out."""
_SMOOTHED_STEPS = 2
_CHANCE = 1e-7
"""That pauses at random are taken for a slow rank, in any one step."""
_FEWEST_PAUSES = 8


@dataclass(frozen=True)
class Late:
    process: int
    span: Span
    cost_ms: float
    evidence: str
    on_its_host: bool
    """Whether it is late against ranks of its own host."""


def late_processes(
    timeline: Timeline,
    reference: Reference,
    threshold: Floats,
    persistence: int,
    slow_network: Flags,
) -> Iterator[Late]:
    at_home, apart, neighbours = _leads(
        timeline, np.where(timeline.logged > 0, reference.excess_ms, np.nan)
    )
    # A stage beside a slow link leads its neighbours too.
    lead = np.fmax(np.fmax(at_home, apart), np.where(slow_network, np.nan, neighbours))
    lateness = np.minimum(zeroed(lead), 2 * _awaited(timeline, reference))

    compared = ~np.isnan(lead) | slow_network  # elsewhere its records are missing, or its peers'
    sigma, learned_from = noise(zeroed(lead)), int(reference.best.sum())
    for process in np.flatnonzero((lateness >= threshold).sum(axis=1) > persistence // 2).tolist():
        logged = np.flatnonzero(compared[process])
        # Only the others' pauses of about its size could add up to it.
        size_ms = rolling(lateness[process, logged], persistence, 0).max(initial=0)
        as_late = lead >= np.maximum(threshold, size_ms) / 2
        by_chance = _too_long_for_chance(np.delete(as_late, process, axis=0))
        steps = max(by_chance, persistence * (3 if _is_thin(timeline, process) else 1))
        # Smoothing and bridging spread one pause over the steps beside it.
        if timeline.has_gaps or (timeline.blur_ms and (timeline.has_pipeline or by_chance)):
            steps += _SMOOTHED_STEPS
        runs = episodes(
            lateness[process, logged], threshold[logged], sigma, steps, learned_from=learned_from
        )
        spans = [Span(int(logged[run.start]), int(logged[run.stop - 1]) + 1) for run in runs]
        for span in spans:
            before = reference.before(span, flags_of(spans, len(threshold)) | ~compared[process])
            during = logged[(logged >= span.start) & (logged < span.stop)]
            lost_ms = reference.lost_ms(span, before)
            cost_ms = min(lost_ms, float(typical(lateness[process, during])))
            series, position = where_awaited(timeline, process, span.columns)
            waits = np.where(timeline.logged > 0, reference.waits_ms, np.nan)[series.members]
            own_ms = lost_ms - (typical(waits[:, span.columns]) - typical(waits[:, before]))
            doubt_ms = _SIGMAS_IF_SMALL * float(
                np.std(zeroed(np.delete(lead, process, axis=0)[:, span.columns]))
            )
            # One that passes on a wait has done no more itself. If most have, the job has grown.
            if (
                own_ms[position] >= _OWN_SHARE * cost_ms > 0
                and not (timeline.blur_ms and cost_ms < min(_SMALL_SHARE * lost_ms, doubt_ms))
                and typical(np.delete(own_ms, position)) < lost_ms / 2
            ):
                evidence = awaited_evidence(series, position, span.columns)
                yield Late(
                    process,
                    span,
                    cost_ms,
                    evidence,
                    bool(typical(at_home[process, during]) >= cost_ms / 2),
                )


def _too_long_for_chance(others_late: Flags) -> int:
    """Ranks that often pause, as for garbage collection, sometimes do so several steps running."""
    onsets = others_late[:, 1:] & ~others_late[:, :-1]
    if onsets.sum() < _FEWEST_PAUSES:
        return 0
    return math.ceil(math.log(_CHANCE / len(onsets)) / math.log(onsets.mean()))


def _leads(timeline: Timeline, excess: Floats) -> Floats:
    """By how much less its waits rose than its peers'.

    There is a table for peers on its host, on others, and beside it in a pipeline. A value is NaN
    where it has no such peers, or better ones.
    """
    leads = np.full((3, *excess.shape), np.nan)

    def ahead(members: Integers) -> Floats:
        peers = ranked(excess[members], 0.5, axis=0)
        peers[np.isfinite(excess[members]).sum(axis=0) < 2] = np.nan
        others = excess[members[::-1]] if len(members) == 2 else peers
        return np.asarray(np.minimum(others - excess[members], others))

    for members in timeline.like_groups:
        place = int(timeline.spans_hosts(members))
        leads[place, members] = np.fmax(leads[place, members], ahead(members))
    alone = np.isnan(leads[1]).all(axis=1)
    for members in filter(timeline.spans_hosts, timeline.communicators):
        leads[1, members] = np.where(
            alone[members, None], np.fmax(leads[1, members], ahead(members)), leads[1, members]
        )
    for series in (series for series in timeline.series if series.is_p2p):
        lead = ahead(series.members) if series.whole else 0
        leads[2, series.members] = np.fmin(leads[2, series.members], lead)
    leads[2, ~alone] = np.nan
    return leads


def _awaited(timeline: Timeline, reference: Reference) -> Floats:
    """By process and step, how much longer its peers spent than it did, in the worst group."""
    by_group: defaultdict[Group, dict[int, Floats]] = defaultdict(dict)
    for series, time_ms in zip(timeline.series, reference.time_ms, strict=True):
        own, kept_waiting = by_group[series.group], zeroed(ranked(time_ms, 0.5, axis=0) - time_ms)
        for member, ms in zip(series.members.tolist(), np.maximum(kept_waiting, 0), strict=True):
            own[member] = own.get(member, 0) + ms
    awaited = np.zeros_like(reference.waits_ms)
    for own in by_group.values():
        awaited[list(own)] = np.maximum(awaited[list(own)], list(own.values()))
    return awaited


def late_faults(timeline: Timeline, found: list[Late]) -> list[Fault]:
    """One fault for the processes of a host that are late together."""
    found, unsure = _without_possible_waiters(timeline, found)
    faults: list[Fault] = []
    for late in sorted(found, key=lambda late: -late.cost_ms):
        process, thin = timeline.processes[late.process], _is_thin(timeline, late.process)
        during = [
            n for n, known in enumerate(faults) if known.span and known.span.overlaps(late.span)
        ]
        if same_host := [n for n in during if faults[n].hosts == (process.host,)]:
            known = faults[same_host[0]]
            faults[same_host[0]] = replace(
                known, processes=tuple(sorted({*known.processes, process}))
            )
        elif not (thin and during):
            faults.append(_fault(late, processes=(process,), likely=thin))
    for late in unsure:
        if not any(known.span and known.span.overlaps(late.span) for known in faults):
            evidence = "some ranks are late, but may only be waiting where nothing is logged"
            faults.append(_fault(replace(late, evidence=evidence)))
    return faults


def _fault(late: Late, processes: tuple[Process, ...] = (), likely: bool = False) -> Fault:
    return Fault(
        kind=FindingKind.COMPUTE,
        processes=processes,
        likely=likely,
        span=late.span,
        cost_ms=late.cost_ms,
        evidence=late.evidence,
    )


def _without_possible_waiters(
    timeline: Timeline, found: list[Late]
) -> tuple[list[Late], list[Late]]:
    """Sends and receives may go unlogged. A stage behind a slow one then looks late."""
    transfers = [series for series in timeline.series if series.is_p2p]
    in_subgroups = any(series.ranks < len(timeline.processes) for series in timeline.series)
    if not found or (all(series.whole for series in transfers) if transfers else not in_subgroups):
        return found, []

    def hosts_late_with(late: Late, among: list[Late]) -> set[str]:
        together = (other for other in among if other.span.overlaps(late.span))
        return {timeline.processes[other.process].host for other in together}

    # A stage waits with all its ranks, so one that is late among its host's own is a source.
    sources = [late for late in found if late.on_its_host]
    if not transfers and _is_connected(timeline):
        sources += (
            late for late in found if not late.on_its_host and not hosts_late_with(late, sources)
        )
    sure = [late for late in sources if len(hosts_late_with(late, sources)) == 1]
    return sure, [late for late in found if late not in sure]


def _is_connected(timeline: Timeline) -> bool:
    """Stages that share no logged communicator must be joined by something unlogged."""
    labels = np.arange(len(timeline.processes))
    for members in timeline.communicators:
        labels[np.isin(labels, labels[members])] = labels[members].min()
    return not labels.any()


def _is_thin(timeline: Timeline, process: int) -> bool:
    """Plugins before 2.30 keep only the last operation of each dump."""
    return bool(np.mean(np.trim_zeros(timeline.logged[process]) < 1) > 0.5)


def where_awaited(
    timeline: Timeline, process: int, columns: slice | Flags
) -> tuple[OperationSeries, int]:
    def kept_waiting_ms(at: tuple[OperationSeries, int]) -> float:
        times = typical(at[0].time_ms[:, columns])
        return float(zeroed(ranked(times, 0.5) - times[at[1]]))

    own = (
        (series, int(at))
        for series in timeline.series
        for at in np.flatnonzero(series.members == process)
        if len(series.members) > 1
    )
    return max(own, key=kept_waiting_ms)


def awaited_evidence(series: OperationSeries, position: int, columns: slice | Flags) -> str:
    times = typical(series.time_ms[:, columns]) / series.per_step
    return (
        f"{describe(series)} takes it {times[position]:.1f} ms and its peers "
        f"{ranked(times, 0.5):.1f} ms, so they wait for it"
    )
