"""Tells when ranks are slow for want of a CPU, which is no fault of a GPU or a link."""

import numpy as np

from paceline.api.diagnosis import Finding, FindingKind
from paceline.telemetry.nccl.operations import Integers
from paceline.telemetry.sources.heartbeats import Heartbeats

_RECENT_STEPS, _LEAST_STEPS_BESIDE = 4, 4
# The waits of the ranks that a transfer passes through add up: a link's two, or a whole ring's.
_TIMES_ON_A_LINK, _TIMES_IN_A_RING = 3, 6


def explains(finding: Finding, heartbeats: Heartbeats) -> bool:
    rises_ms = _rises_ms(heartbeats, finding.first_step, finding.last_step)
    if finding.kind is FindingKind.COMPUTE and finding.ranks:
        return max(rises_ms.get(rank, 0) for rank in finding.ranks) > (finding.cost_ms or 0) / 2
    times = _TIMES_ON_A_LINK if finding.pods else _TIMES_IN_A_RING
    return times * max(rises_ms.values(), default=0) > (finding.cost_ms or 0)


def short_of_cpu(heartbeats: Heartbeats, lost_ms: float) -> tuple[str, ...]:
    """The nodes on which waiting for a CPU could account for that much of a step."""
    rises_ms = _rises_ms(heartbeats, None, None)
    ranks = {rank for rank, ms in rises_ms.items() if _TIMES_IN_A_RING * ms > lost_ms}
    return tuple(sorted({r.host.node for r in heartbeats.latest if r.heartbeat.rank in ranks}))


def _rises_ms(heartbeats: Heartbeats, first: int | None, last: int | None) -> dict[int, float]:
    """By rank, in those steps or else the latest, against the calmer of the other steps.

    Later ones count too: a job that begins on a busy host learns its healthy times from them.
    """
    rises_ms = {}
    for rank, log in heartbeats.by_rank.items():
        steps = log.step_table
        earlier = steps.number < (steps.number[-_RECENT_STEPS:][0] if first is None else first)
        later = steps.number > (last or log.last_step)
        during = steps.cpu_wait_us[~earlier & ~later]
        if during.any():
            usual_us = _calm_us(steps.cpu_wait_us[earlier], unknown=0)
            usual_us = min(usual_us, _calm_us(steps.cpu_wait_us[later], unknown=usual_us))
            rises_ms[rank] = float(during.mean() - usual_us) / 1000
    return rises_ms


def _calm_us(waits_us: Integers, unknown: int) -> int:
    if len(waits_us) < _LEAST_STEPS_BESIDE:
        return unknown
    return int(np.sort(waits_us)[len(waits_us) // 4])
