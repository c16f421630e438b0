"""Finds a link that has been slow since the job's first step, and so is part of its baseline.

No step is quicker, so the clock cannot show such a fault. It takes two witnesses in its place: the
probe must find that a link stands out from its group's, and the job must be seen to stand still
for as long as that link explains.
"""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import TypeVar

from paceline.api.diagnosis import Baseline, Extent, Finding, FindingKind, Loss
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.base import Pace
from paceline.detect.contention import explains
from paceline.detect.places import MOST_PATHS, place_on_links, place_on_paths
from paceline.telemetry.group_waits import STEPS_COMPARED, GroupWaits
from paceline.telemetry.probes import SLOW_AT, ProbeResult, SlowLink, TroubledLink
from paceline.telemetry.sources.steps import Window, typical_step_ms
from paceline.telemetry.steps import Step
from paceline.wire.sampling import LARGE_JOB_STRIDE

FIRST_CHECK, SECOND_CHECK = 1, 2
"""The times in these two requests for a probe. They lie before that of any other."""

_GLARING_AT = 0.25
"""The share of the usual rate under which one probe is enough to name a link."""
_FRESH_STEPS = 2 * LARGE_JOB_STRIDE
_RATE_ERROR = 1.25
_ON_THE_SLOW_PATH_AT = 0.5
"""The share of a slow path's time for which a group must wait, to be taken to use that path."""
_MOST_OF_A_STEP = 0.95
_RELEARNING_STEPS = 5
_KEEP_THE_JOBS_OWN_PACE = {"avoided_links", "reconnect"}
"""The instructions under which a step takes what it would take with no fault and no remedy."""

_Link = TypeVar("_Link", SlowLink, TroubledLink)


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

    def costs_of(links: Iterable[_Link]) -> dict[_Link, float]:
        priced = ((link, _cost_ms(link, waits, step_ms, policy.slowdown_share)) for link in links)
        return {link: cost_ms for link, cost_ms in priced if cost_ms}

    finding = known or Finding(
        kind=FindingKind.NETWORK,
        loss=Loss.BANDWIDTH,
        first_step=0,
        since=now,
        found_after_ms=round((latest.number + 1) * step_ms),
        evidence="",
    )
    if by_link := costs_of(_odd_links(probe)):
        finding = place_on_links(finding, list(by_link), probe, window.hosts)
        cost_ms = max(by_link.values())
    elif by_path := costs_of(_links_on_a_slow_path(probe, waits)):
        finding, cost_ms = place_on_paths(finding), max(by_path.values())
    else:
        return None
    # One quick step, such as the first after the fault, must not lower a known cost.
    finding = finding.replace(cost_ms=round(max(finding.cost_ms or 0, cost_ms)))
    return None if explains(finding, waits.heartbeats) else finding


def leaves_doubt(probe: ProbeResult) -> bool:
    """Whether a first check that has raised no finding is worth a second."""
    has_odd_link = any(link.stands_out for link in probe.slow_links)
    return has_odd_link or any(link.step_ms for link in probe.troubled_links)


def is_disproved(finding: Finding, probe: ProbeResult | None) -> bool:
    """Whether a later probe has found no link slow, not even for want of a CPU."""
    if not probe or probe.time < int(finding.since.timestamp()):
        return False
    if finding.extent is Extent.PATHS:
        return not probe.troubled_links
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


def _odd_links(probe: ProbeResult) -> list[SlowLink]:
    odd = [link for link in probe.slow_links if link.stands_out]
    if probe.time == FIRST_CHECK:
        return [link for link in odd if link.rate_share < _GLARING_AT]
    return odd


def _links_on_a_slow_path(probe: ProbeResult, waits: GroupWaits) -> Iterator[TroubledLink]:
    """Those on which the job's own connection seems to have drawn a slow path."""
    if probe.time == FIRST_CHECK:
        return
    for link in probe.troubled_links:
        if 0 < _ON_THE_SLOW_PATH_AT * link.step_ms <= (waits.least_ms(link.group, link.use) or 0):
            yield link


def _cost_ms(link: _Link, waits: GroupWaits, step_ms: float, threshold: float) -> float | None:
    """What the link adds to a step. None unless every witness puts that over the threshold."""
    wait_ms, stall_ms = waits.least_ms(link.group, link.use), waits.least_stall_ms
    if wait_ms is None or stall_ms is None:
        return None
    if link.step_ms > _RATE_ERROR * step_ms:  # the job is quicker than such a link would allow
        return None
    usual_ms = link.step_ms * link.rate_share
    by_bytes_ms = link.step_ms - usual_ms
    by_waits_ms = wait_ms * (1 - link.rate_share)
    cost_ms = min(by_waits_ms, stall_ms, MOST_PATHS * by_bytes_ms, _MOST_OF_A_STEP * step_ms)
    proven_ms = min(cost_ms, by_bytes_ms, wait_ms - usual_ms)
    return cost_ms if proven_ms >= threshold * (step_ms - cost_ms) else None
