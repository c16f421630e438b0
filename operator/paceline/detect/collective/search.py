"""Joins the tests for late ranks and slow transfers, and keeps what really cost the job time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from paceline.api.diagnosis import FindingKind
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.collective.faults import Fault, Span
from paceline.detect.collective.late import late_faults, measure_lateness
from paceline.detect.collective.network import network_faults
from paceline.detect.collective.reference import Reference, excess_ms, learn_reference
from paceline.detect.collective.series import episodes, noise, ranked, typical, without_holes
from paceline.detect.collective.transfers import slow_transfer_ms
from paceline.telemetry.nccl.operations import Floats
from paceline.telemetry.nccl.timeline import Timeline

LEAST_STEPS = 6
_START_UP_STEPS, _WARM_UP_STEPS = 2, 20
_LEAST_STEPS_IF_SLOW_FROM_START = 10
# A fault lets ranks finish unevenly, so a share of its cost may pass for a second fault. The share
# is larger where the waits that make up for it, in Send and Recv, are not logged.
_SKEW_SHARE, _UNLOGGED_SKEW_SHARE = 0.045, 0.18


@dataclass(frozen=True)
class Verdict:
    faults: list[Fault]
    healthy_step_ms: float
    healthy_operation_ms: dict[str, float]
    """By kind. With these stored, a lasting fault is never learned as normal."""


def find_faults(
    timeline: Timeline, policy: StragglerPolicySpec, stored: Mapping[str, float] | None = None
) -> Verdict:
    """Every fault in the timeline, ended or not, by start."""
    reference = learn_reference(timeline, policy.slowdown_share, stored or {})
    excess = excess_ms(timeline, reference.time_ms) + reference.constant_wait_ms[:, None]
    lateness, transfers = measure_lateness(timeline, excess), slow_transfer_ms(timeline, reference)
    tolerated_ms = policy.slowdown_share * reference.step_ms

    def find(signal: Floats, threshold: Floats, sigma: float) -> Iterator[Span]:
        if timeline.steps_per_column > 1:
            signal = without_holes(signal)
        persistence = policy.persistence.steps + 1  # the first is often slow only in part
        return episodes(signal, threshold, sigma, persistence, learned_from=reference.steps)

    all_wait, latest = ranked(excess, 0.5, axis=0), lateness.ms.max(axis=0)
    skew_share = _SKEW_SHARE if timeline.logs_transfers else _UNLOGGED_SKEW_SHARE
    threshold = tolerated_ms + skew_share * np.maximum(transfers, 0) + _SKEW_SHARE * latest
    suspects = np.flatnonzero(
        (lateness.ms >= threshold).sum(axis=1) > policy.persistence.steps // 2
    )
    late = [
        (int(process), span)
        for process in suspects
        for span in find(lateness.ms[process], threshold, lateness.noise_ms)
    ]
    faults = list(late_faults(timeline, excess, lateness, late))

    # The quickest rank's time understates a slow link, so the job's own loss is what counts.
    unowned = np.maximum(transfers, np.minimum(all_wait - latest, 4 * transfers))
    threshold = tolerated_ms + _SKEW_SHARE * latest
    for span in find(unowned, threshold, noise(transfers)):
        faults += network_faults(timeline, reference, span, float(typical(unowned[span.columns])))
    for span in find(lateness.unexplained_ms, threshold, noise(lateness.unexplained_ms)):
        cost_ms = float(typical(lateness.unexplained_ms[span.columns]))
        evidence = f"receives wait {cost_ms:.0f} ms longer a step, though no sender is late"
        faults.append(
            Fault(kind=FindingKind.NETWORK, span=span, cost_ms=cost_ms, evidence=evidence)
        )

    real = list(_costly(timeline, reference, faults, policy))
    kept = [fault for fault in real if not _explained_by_another(fault, real)]
    kept.sort(key=lambda fault: fault.span.start if fault.span else 0)
    return Verdict(kept, reference.step_ms, _by_kind(timeline, reference))


def _costly(
    timeline: Timeline, reference: Reference, faults: list[Fault], policy: StragglerPolicySpec
) -> Iterator[Fault]:
    """Leaves out warm-up, and slow operations that compute has hidden."""
    for fault in faults:
        assert fault.span
        first, last = timeline.steps[[fault.span.start, fault.span.stop - 1]]
        ended = len(timeline.steps) - fault.span.stop >= policy.persistence.steps
        too_soon = _WARM_UP_STEPS if ended else _LEAST_STEPS_IF_SLOW_FROM_START
        if first <= _START_UP_STEPS and last < too_soon:
            continue
        cost_ms = min(fault.cost_ms, _most_lost_ms(timeline, reference, fault.span))
        if cost_ms >= policy.slowdown_share * reference.step_ms / 2 > 0:
            yield replace(fault, cost_ms=cost_ms, ended=ended)


def _most_lost_ms(timeline: Timeline, reference: Reference, span: Span) -> float:
    """What a step lost by the clock, allowing for how coarse dump times are."""
    if not timeline.tells_time:
        return np.inf
    steps = timeline.steps[span.stop - 1] - timeline.steps[span.start] + timeline.steps_per_column
    elapsed_ms = (timeline.ended_us[span.stop - 1] - timeline.began_us[span.start]) / 1000
    doubt_ms = 2 * timeline.dump_interval_ms * (1 / steps + 1 / reference.steps)
    return float(elapsed_ms / steps + doubt_ms - reference.step_ms)


def _explained_by_another(fault: Fault, faults: list[Fault]) -> bool:
    """A mere sign of waiting adds nothing to a finding that says why."""
    return not (fault.processes or fault.involved_hosts) and any(
        (other.processes or other.involved_hosts)
        and other.span
        and fault.span
        and other.span.overlaps(fault.span)
        for other in faults
    )


def _by_kind(timeline: Timeline, reference: Reference) -> dict[str, float]:
    by_kind = defaultdict(list)
    for series, healthy_ms in zip(timeline.series, reference.transfer_ms, strict=True):
        if not np.isnan(healthy_ms):
            by_kind[series.kind].append(healthy_ms / series.per_step)
    return {kind: median(times) for kind, times in by_kind.items()}
