"""Finds the ranks that others wait for, and that are not themselves waiting."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from paceline.api.diagnosis import FindingKind
from paceline.detect.collective.faults import Fault, Span, size_text
from paceline.detect.collective.series import noise, ranked, typical, zeroed
from paceline.telemetry.nccl.operations import Floats
from paceline.telemetry.nccl.timeline import OperationSeries, Timeline


@dataclass(frozen=True)
class Lateness:
    ms: Floats
    """By process and step."""
    noise_ms: float
    unexplained_ms: Floats
    """By step, waiting at a receive for a sender that none of its other peers finds late."""


def measure_lateness(timeline: Timeline, excess: Floats) -> Lateness:
    """A rank is late by what its peers' time rose more than its own, if they were seen to wait."""
    groups = defaultdict(list)
    ahead_of_all_neighbours = np.full_like(excess, np.inf)
    for series in timeline.series:
        if len(series.members) > 1:
            groups[series.group].append(series)
        elif series.is_p2p:  # the neighbour has no log
            ahead_of_all_neighbours[series.members] = 0

    ahead = np.full_like(excess, -np.inf)
    in_collectives, in_transfers, seen = (np.zeros_like(excess) for _ in range(3))
    for group in groups.values():
        members = np.unique(np.concatenate([series.members for series in group]))
        seen[members] = 0
        for series in group:
            seen[series.members] += _kept_waiting(series)
        peers = ranked(excess[members], 0.5, axis=0)
        lead = peers - excess[members]
        ahead[members] = np.maximum(ahead[members], lead)
        late = np.minimum(np.minimum(lead, peers), 2 * seen[members])
        if group[0].is_p2p:
            in_transfers[members] = np.maximum(in_transfers[members], late)
            ahead_of_all_neighbours[members] = np.minimum(ahead_of_all_neighbours[members], lead)
        else:
            in_collectives[members] = np.maximum(in_collectives[members], late)

    # A stage behind a slow link looks late from one side. A slow stage does from both.
    confirmed = np.minimum(in_transfers, ahead_of_all_neighbours)
    late_ms = np.maximum(in_collectives, confirmed)
    return Lateness(
        ms=late_ms,
        noise_ms=max(noise(ahead[np.isfinite(ahead[:, 0])]), noise(excess - excess.mean(axis=0))),
        unexplained_ms=in_transfers.max(axis=0) - late_ms.max(axis=0),
    )


def late_faults(
    timeline: Timeline, excess: Floats, lateness: Lateness, spans: list[tuple[int, Span]]
) -> Iterator[Fault]:
    """One fault for the processes of a host that are late together."""
    together: list[tuple[str, Span, list[int]]] = []
    for process, span in sorted(spans, key=lambda late: late[1].start - late[1].stop):
        host = timeline.processes[process].host
        same = (late for h, s, late in together if h == host and s.overlaps(span))
        if (late := next(same, None)) is None:
            together.append((host, span, [process]))
        elif process not in late:
            late.append(process)

    for _, span, late in together:
        cost_ms, worst = max((float(typical(lateness.ms[p, span.columns])), p) for p in late)
        series, position = _where_awaited(timeline, worst, span)
        times = typical(series.time_ms[:, span.columns]) / series.per_step
        own_rise = max(0.0, float(typical(excess[worst, span.columns])))
        yield Fault(
            kind=FindingKind.COMPUTE,
            processes=tuple(timeline.processes[process] for process in sorted(late)),
            likely=timeline.steps_per_column > 1,
            span=span,
            cost_ms=cost_ms,
            evidence=(
                f"{describe(series)} takes it {times[position]:.1f} ms and its peers "
                f"{ranked(times, 0.5):.1f} ms, so they wait for it; its own time in operations "
                f"is up {own_rise:.0f} ms a step, against their {own_rise + cost_ms:.0f} ms"
            ),
        )


def describe(series: OperationSeries) -> str:
    size = f" of {size_text(series.size_bytes)}" if series.size_bytes else ""
    among = "" if series.is_p2p else f" among {series.ranks} ranks"
    return f"{series.operation}{size}{among}"


def _kept_waiting(series: OperationSeries) -> Floats:
    """By member and step, how much longer its peers spent here than it did."""
    times = series.time_ms
    if series.is_p2p:
        times = np.maximum(times - zeroed(series.transfer_ms), 0)
    return np.maximum(zeroed(ranked(times, 0.5, axis=0) - times), 0)


def _where_awaited(timeline: Timeline, process: int, span: Span) -> tuple[OperationSeries, int]:
    own = [
        (series, int(position))
        for series in timeline.series
        for position in np.flatnonzero(series.members == process)
    ]
    return max(own, key=lambda at: float(typical(_kept_waiting(at[0])[at[1], span.columns])))
