"""Finds a link that has been slow since the job's first step, and so is part of its baseline.

No step is quicker, so the clock cannot show such a fault. It takes two witnesses in its place: the
probe must find that a link stands out from its group's, and the job must be seen to stand still
for as long as that link explains.
"""

from collections.abc import Sequence
from datetime import datetime

from paceline.api.diagnosis import Baseline, Finding, FindingKind, Loss
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.base import Pace
from paceline.detect.contention import explains
from paceline.detect.places import MOST_PATHS, place_on_links
from paceline.telemetry.group_waits import STEPS_COMPARED, GroupWaits
from paceline.telemetry.probes import SLOW_AT, ProbeResult, SlowLink
from paceline.telemetry.sources.steps import Window, typical_step_ms
from paceline.telemetry.steps import Step
from paceline.wire.sampling import LARGE_JOB_STRIDE

FIRST_CHECK, SECOND_CHECK = 1, 2
"""The times in these two requests for a probe. They lie before that of any other."""

_GLARING_AT = 0.25
"""The share of the usual rate under which one probe is enough to name a link."""
_FRESH_STEPS = 2 * LARGE_JOB_STRIDE
_RATE_ERROR = 1.25
_MOST_OF_A_STEP = 0.95
_RELEARNING_STEPS = 5
_KEEP_THE_JOBS_OWN_PACE = {"avoided_links", "reconnect"}
"""The instructions under which a step takes what it would take with no fault and no remedy."""


def is_from_the_start(finding: Finding) -> bool:
    return finding.kind is FindingKind.NETWORK and finding.first_step == 0


def find_slow_start(
    window: Window,
    waits: GroupWaits,
    known: Finding | None,
    policy: StragglerPolicySpec,
    now: datetime,
) -> Finding | None:
    """The fault that the check at the start shows, or the `known` one if it still shows."""
    latest = window.steps[-1]
    probe = latest.collectives.probe if latest.collectives else None
    if not probe or not (known or _is_fresh_check(probe, latest)):
        return None

    step_ms = typical_step_ms(window.steps[-STEPS_COMPARED:])
    costs_ms = {
        link: cost_ms
        for link in probe.slow_links
        if link.stands_out and (probe.time != FIRST_CHECK or _rate_share(link) < _GLARING_AT)
        if (cost_ms := _cost_ms(link, waits, step_ms, policy.slowdown_share))
    }
    if not costs_ms:
        return None
    finding = known or Finding(
        kind=FindingKind.NETWORK,
        loss=Loss.BANDWIDTH,
        first_step=0,
        since=now,
        found_after_ms=round((latest.number + 1) * step_ms),
        evidence="",
    )
    # One quick step, such as the first after the fault, must not lower a known cost.
    finding = finding.replace(cost_ms=round(max(finding.cost_ms or 0, *costs_ms.values())))
    finding = place_on_links(finding, list(costs_ms), probe, window.hosts)
    return None if explains(finding, waits.heartbeats) else finding


def is_disproved(finding: Finding, probe: ProbeResult | None) -> bool:
    """Whether a later probe has found no link slow, not even for want of a CPU."""
    if not probe or probe.time < int(finding.since.timestamp()):
        return False
    return not probe.slow_links and probe.least_mbps >= SLOW_AT * probe.usual_mbps


def baseline_without(finding: Finding, known: Baseline | None, window: Window) -> Baseline:
    """An estimate, unless the known baseline is free of the fault already."""
    step_ms, cost_ms = typical_step_ms(window.steps[-STEPS_COMPARED:]), finding.cost_ms or 0
    if known and known.step_ms <= step_ms - cost_ms / 2:
        return known
    healthy_ms = round(step_ms - min(cost_ms, _MOST_OF_A_STEP * step_ms), 3)
    if not known:
        return Baseline(step_ms=healthy_ms, estimated=True)
    return known.replace(step_ms=healthy_ms, spread_ms=None, estimated=True)


def relearned(baseline: Baseline, window: Window, findings: Sequence[Finding]) -> Baseline:
    """Replaces an estimate with a measurement, once a few steps have run free of these faults."""
    recent = window.steps[-_RELEARNING_STEPS:]
    in_force = recent[-1].instructions
    is_avoided = "avoided_links" in in_force
    is_measurable = (
        len(recent) == _RELEARNING_STEPS
        and in_force.keys() <= _KEEP_THE_JOBS_OWN_PACE
        and all(step.instructions == in_force for step in recent)
        and all(is_avoided and finding.kind is FindingKind.NETWORK for finding in findings)
    )
    if not (baseline.estimated and is_measurable):
        return baseline
    return baseline.replace(step_ms=round(typical_step_ms(recent), 3), estimated=None)


def early_pace(window: Window, baseline: Baseline, policy: StragglerPolicySpec) -> Pace:
    """The pace of a job that has run too few steps for its ranks to be compared."""
    recent = window.steps[-policy.persistence.steps :]
    slow = [step.duration_ms >= baseline.step_ms * (1 + policy.slowdown_share) for step in recent]
    return Pace(
        step_ms=typical_step_ms(recent),
        steps_ms=[step.duration_ms for step in window.steps],
        slow_at_times=any(slow),
        slow_throughout=all(slow),
    )


def _is_fresh_check(probe: ProbeResult, latest: Step) -> bool:
    """Records repeat a probe for ever, and it must not be held against waits of much later."""
    is_recent = latest.number - latest.directive.since_step <= _FRESH_STEPS
    return probe.time <= SECOND_CHECK and is_recent and not latest.was_aided


def _cost_ms(link: SlowLink, waits: GroupWaits, step_ms: float, threshold: float) -> float | None:
    """What the link adds to a step. None unless every witness puts that over the threshold."""
    wait_ms, stall_ms = waits.least_ms(link.group, link.use), waits.least_stall_ms
    if wait_ms is None or stall_ms is None:
        return None
    if link.step_ms > _RATE_ERROR * step_ms:  # the job is quicker than such a link would allow
        return None
    usual_ms = link.step_ms * _rate_share(link)
    by_bytes_ms = link.step_ms - usual_ms
    by_waits_ms = wait_ms * (1 - _rate_share(link))
    cost_ms = min(by_waits_ms, stall_ms, MOST_PATHS * by_bytes_ms, _MOST_OF_A_STEP * step_ms)
    proven_ms = min(cost_ms, by_bytes_ms, wait_ms - usual_ms)
    return cost_ms if proven_ms >= threshold * (step_ms - cost_ms) else None


def _rate_share(link: SlowLink) -> float:
    return link.mbps / link.usual_mbps if link.usual_mbps else 1.0
