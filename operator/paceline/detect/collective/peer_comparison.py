"""Finds ranks that are late even in a job's best steps, by comparing them with their like.

No step shows what such a job would take without them. So the cost is one that can be proved from
below, whatever overlaps.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from paceline.detect.collective.faults import Span
from paceline.detect.collective.late import Late, awaited_evidence, where_awaited
from paceline.detect.collective.reference import COMPARABLE_STEPS, Reference
from paceline.detect.collective.series import at_least, ranked, typical
from paceline.telemetry.nccl.operations import Floats, Integers
from paceline.telemetry.timeline import Timeline

# A delay before the step stretches the first gap as a slower GPU would, and costs less.
_MARGIN_FOR_A_RATIO = 1.5


def always_late(timeline: Timeline, reference: Reference, share: float) -> Iterator[Late]:
    best, step_ms = reference.best, reference.step_ms
    least_ms = step_ms * share / (1 + share)
    if best.sum() < COMPARABLE_STEPS:
        return
    waits = np.where(timeline.logged > 0, reference.waits_ms, np.nan)[:, best]
    groups_of = defaultdict(list)
    for peers in timeline.like_groups:
        usual = ranked(waits[peers], 0.5, axis=0)
        leads = usual - waits[peers]
        for member, lead, typical_ms in zip(peers.tolist(), leads, typical(leads), strict=True):
            groups_of[member].append(
                (peers, at_least(lead) if typical_ms >= least_ms else 0, typical_ms)
            )

    for process, groups in groups_of.items():
        if not any(sure_ms for _, sure_ms, _ in groups):  # as for nearly all
            continue
        # A heavy stage or a busy expert is as late as its replicas on other hosts.
        apart = [g for g in groups if timeline.spans_hosts(g[0])]
        peers, sure_ms, lead_ms = min(apart or groups, key=lambda group: group[1])
        if sure_ms < least_ms:
            continue
        sure_wait_ms, wait_ms = max(
            _longest_wait_ms(timeline, process, own, reference) for own, _, _ in apart or groups
        )
        sure_ratio, ratio = _gap_ratio(timeline, process, peers, reference)
        if sure_wait_ms >= least_ms or sure_ratio >= 1 + _MARGIN_FOR_A_RATIO * share:
            cost_ms = min(float(lead_ms), max(wait_ms, step_ms * (1 - 1 / ratio)))
            evidence = awaited_evidence(*where_awaited(timeline, process, best), best)
            at_home = any(ms >= least_ms for own, ms, _ in groups if not timeline.spans_hosts(own))
            yield Late(process, Span(0, len(best)), cost_ms, evidence, at_home)


def _longest_wait_ms(
    timeline: Timeline, process: int, peers: Integers, reference: Reference
) -> tuple[float, float]:
    """Peers wait in one operation for no longer than the rank is behind them."""
    shape = len(timeline.processes), int(reference.best.sum())
    by_kind = defaultdict[str, Floats](lambda: np.full(shape, np.nan))
    for series in timeline.series:
        if not series.is_p2p and np.isin(series.members, peers).any():
            own = by_kind[series.kind]
            own[series.members] = np.fmax(own[series.members], series.most_ms[:, reference.best])
    waits = (ranked(own[peers], 0.5, axis=0) - own[process] for own in by_kind.values())
    known = (each for each in waits if np.isfinite(each).sum() >= COMPARABLE_STEPS)
    return max(((at_least(each), float(typical(each))) for each in known), default=(0, 0))


def _gap_ratio(
    timeline: Timeline, process: int, peers: Integers, reference: Reference
) -> tuple[float, float]:
    """How much longer it takes from a step's start, where all ranks are level, to an operation."""
    others = peers[peers != process]
    gaps, places = timeline.gap_ms[:, reference.best], timeline.gap_before[:, reference.best]
    same = (places[others] == places[process]) & (gaps[others] > 0)
    ratios: Floats = gaps[process] / ranked(np.where(same, gaps[others], np.nan), 0.5, axis=0)
    if np.isfinite(ratios).sum() < max(COMPARABLE_STEPS, len(ratios) / 2):
        return 1.0, 1.0
    return at_least(ratios), max(1.0, float(typical(ratios)))
