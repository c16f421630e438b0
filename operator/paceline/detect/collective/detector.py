"""Runs the search for late ranks and slow transfers over a job's recent steps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from statistics import median

import numpy as np

from paceline.api.diagnosis import Baseline, Finding, FindingKind
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.base import RELEARNING_STEPS, Candidate, Detection, Pace, Prior, unchanged
from paceline.detect.collective.faults import Fault
from paceline.detect.collective.ports import with_port
from paceline.detect.collective.precheck import is_steady
from paceline.detect.collective.search import LEAST_STEPS, Verdict, find_faults
from paceline.telemetry.nccl.cadence import SLOW_STEP_US, SURE_AFTER_US
from paceline.telemetry.nccl.operations import Process
from paceline.telemetry.sources.steps import patience
from paceline.telemetry.store import Telemetry
from paceline.telemetry.sum_log import SumLog
from paceline.telemetry.sums import REPORTED
from paceline.telemetry.timeline import Timeline, build_timeline

_LEARNING_STEPS = 10
_LAG_STEPS = 4
"""A slow job is not called unexplained before the detector has had this many more to go on."""
_CLEARLY_FASTER = 0.95
_SHORTEST_INFERRED_STEP_MS = 20
_SAME_STEP = 1.3
_PLACES_STORED = 16

_Logs = Mapping[Process, SumLog]


@dataclass(frozen=True)
class Comparison:
    timeline: Timeline
    verdict: Verdict


class CollectiveDetector:
    def owns(self, finding: Finding) -> bool:
        return finding.first_step is not None

    def detect(
        self, telemetry: Telemetry, prior: Prior, policy: StragglerPolicySpec, now: datetime
    ) -> Detection | None:
        baseline, last_heard = prior.baseline, telemetry.last_heard
        step = telemetry.window.steps[-1] if telemetry.window else None
        if not last_heard or (step and step.pipeline and not baseline):
            return None
        logs = telemetry.heartbeats.logs or telemetry.inspector.logs
        first = min(logs, default=None)
        steps = logs[first].step_table if first else SumLog().step_table
        steps_ms: Sequence[float] = (steps.duration_us[steps.duration_us > 0] / 1000).tolist()
        if now - last_heard > patience(median(steps_ms[-policy.persistence.steps :] or [0])):
            return None
        if not first:
            return Detection(baseline, unchanged(prior.findings))
        same_steps = baseline and baseline.cadence == _stored(logs[first].cadence)
        judged = telemetry.judged.get(first, -1)
        if baseline and same_steps and is_steady(steps, judged, telemetry, prior, policy):
            pace = _pace(logs[first], steps_ms, baseline, policy)
            return Detection(baseline, unchanged(prior.findings), pace)

        # Inspector can place a link. The library's waits are whole where Inspector's have gaps.
        compared = None
        for each in _comparisons(telemetry, steps_ms, policy):
            compared = each if not compared or _names(each) > _names(compared) else compared
            if _names(compared):
                break
        if not compared:
            return Detection(baseline, unchanged(prior.findings))
        timeline, verdict = compared.timeline, compared.verdict
        if not telemetry.heartbeats.logs:
            steps_ms = verdict.steps_ms.tolist()
        # A remedy's pace is not the job's own, which would look slow when it is withdrawn.
        if not (baseline and (baseline.forward_ms or (step and step.was_aided))):
            cadence = logs[first].cadence if telemetry.heartbeats.logs else timeline.cadence
            baseline = _better_baseline(baseline, verdict, _stored(cadence), policy)
        found = verdict.faults
        if step and step.was_aided:
            found = list(_against_the_baseline(verdict, baseline, policy))
        faults = (with_port(fault, telemetry, timeline.processes) for fault in found)
        candidates = [Candidate(_finding(f, timeline, telemetry, baseline, now)) for f in faults]
        if all(c.finding.until for c in candidates):
            candidates += unchanged(_lasting(prior.findings, steps_ms, baseline, policy))
        pace = _pace(logs[first], steps_ms or [baseline.step_ms], baseline, policy)
        return Detection(baseline, candidates, pace, workings=compared)


def _comparisons(
    telemetry: Telemetry, reported_ms: Sequence[float], policy: StragglerPolicySpec
) -> Iterator[Comparison]:
    for logs in telemetry.inspector.logs, telemetry.heartbeats.logs:
        sums = {process: log.sums() for process, log in logs.items()}
        timeline = build_timeline(sums, common=not telemetry.complete)
        if timeline and _is_sure(timeline, telemetry, reported_ms):
            whole_steps = telemetry.complete or _has_whole_steps(timeline)
            yield Comparison(timeline, find_faults(timeline, policy, whole_steps))


def _is_sure(timeline: Timeline, telemetry: Telemetry, reported_ms: Sequence[float]) -> bool:
    """A step that is inferred from operations may yet turn out to be a layer, or a microbatch."""
    if telemetry.complete:
        return len(timeline.steps) >= LEAST_STEPS
    known_ms = timeline.step_ms[~np.isnan(timeline.step_ms)]
    if len(timeline.steps) < _LEARNING_STEPS or not timeline.tells_time:
        return False
    if timeline.cadence == REPORTED:
        return True
    # The others may have seen a rarer operation, and be waiting for it to recur.
    if (
        telemetry.inspector.searching
        and timeline.steps[-1] * np.mean(known_ms) < SURE_AFTER_US / 1000
    ):
        return False
    if telemetry.heartbeats.logs:
        return bool(1 / _SAME_STEP < np.mean(known_ms) / np.mean(reported_ms) < _SAME_STEP)
    return bool(np.mean(known_ms) >= _SHORTEST_INFERRED_STEP_MS)


def _has_whole_steps(timeline: Timeline) -> bool:
    step_us = 1000 * np.nanmean(timeline.step_ms)
    old = timeline.steps[-1] * step_us >= SURE_AFTER_US
    return bool(timeline.cadence == REPORTED or old or step_us >= SLOW_STEP_US)


def _names(compared: Comparison) -> bool:
    return any(fault.processes and not fault.ended for fault in compared.verdict.faults)


def _against_the_baseline(
    verdict: Verdict, baseline: Baseline, policy: StragglerPolicySpec
) -> Iterator[Fault]:
    """Beside the steps that a route has sped up, the job's own network looks slow."""
    was_sped_up = verdict.healthy_step_ms < _CLEARLY_FASTER * baseline.step_ms
    for fault in verdict.faults:
        if not (was_sped_up and fault.span and fault.kind is FindingKind.NETWORK):
            yield fault
            continue
        steps_ms = verdict.steps_ms[fault.span.columns].tolist()
        lately_ms = median(steps_ms[-policy.persistence.steps :])
        # A span of the job's own steps may end in a grave fault, which its cost then shows.
        step_ms = max(median(steps_ms), min(lately_ms, verdict.healthy_step_ms + fault.cost_ms))
        lost_ms = step_ms - baseline.step_ms
        if lost_ms >= baseline.step_ms * policy.slowdown_share:
            yield replace(fault, cost_ms=min(fault.cost_ms, lost_ms))


def _stored(cadence: str) -> str | None:
    return None if cadence == REPORTED else cadence


def _lasting(
    findings: Sequence[Finding],
    steps_ms: Sequence[float],
    baseline: Baseline,
    policy: StragglerPolicySpec,
) -> Iterator[Finding]:
    """Those for which the job is still slow, though the steps that showed them are gone."""
    recent_ms = median(steps_ms[-policy.persistence.steps :] or [0])
    for finding in findings:
        least_ms = max(baseline.step_ms * policy.slowdown_share / 2, (finding.cost_ms or 0) / 2)
        if recent_ms >= baseline.step_ms + least_ms:
            yield finding


def _pace(
    log: SumLog, steps_ms: Sequence[float], baseline: Baseline, policy: StragglerPolicySpec
) -> Pace:
    persistence = policy.persistence.steps
    steps_ms = steps_ms[-max(RELEARNING_STEPS, persistence + _LAG_STEPS) :]
    tolerated_ms = baseline.step_ms * policy.slowdown_share + (baseline.spread_ms or 0)
    slow = [ms >= baseline.step_ms + tolerated_ms for ms in steps_ms]
    lately = log.step_table.number > log.last_step - RELEARNING_STEPS
    return Pace(
        step_ms=median(steps_ms[-persistence:]),
        steps_ms=steps_ms,
        slow_at_times=any(slow[-persistence:]),
        slow_throughout=all(slow[-persistence - _LAG_STEPS :]),
        # Where waits are timed, a rise in them is a finding. Elsewhere it would pass for compute.
        workload_grew=bool(log.streams) and not lately.all() and all(slow[-int(lately.sum()) :]),
    )


def _better_baseline(
    known: Baseline | None, verdict: Verdict, cadence: str | None, policy: StragglerPolicySpec
) -> Baseline:
    traits = tuple(sorted(verdict.traits))
    if known and (known.cadence == cadence or known.operation_ms):
        faster = verdict.healthy_step_ms + verdict.doubt_ms < _CLEARLY_FASTER * known.step_ms
        found_late = any(fault.span and not fault.span.start for fault in verdict.faults)
        if not faster or (verdict.faults and not found_late):
            known = known.replace(traits=tuple(sorted({*known.traits, *traits})))
            spread_ms = _spread_ms(verdict, policy) or 0
            wider = spread_ms > 1.5 * (known.spread_ms or 0) and not verdict.faults
            return known.replace(spread_ms=spread_ms) if wider else known
    return Baseline(
        step_ms=max(0.001, round(verdict.healthy_step_ms, 3)),
        spread_ms=_spread_ms(verdict, policy),
        cadence=cadence,
        traits=traits,
    )


def _spread_ms(verdict: Verdict, policy: StragglerPolicySpec) -> float | None:
    matters = verdict.noise_ms > verdict.healthy_step_ms * policy.slowdown_share / 4
    return round(verdict.noise_ms, 3) if matters else None


def _finding(
    fault: Fault, timeline: Timeline, telemetry: Telemetry, baseline: Baseline, now: datetime
) -> Finding:
    assert fault.span
    first, last, latest = map(int, timeline.steps[[fault.span.start, fault.span.stop - 1, -1]])
    lasted_ms = (latest - first + 1) * baseline.step_ms + (last - first + 1) * fault.cost_ms
    hosts = list(dict.fromkeys(telemetry.hosts[name] for name in fault.hosts))[:_PLACES_STORED]
    ranks = (telemetry.ranks.get(process) for process in fault.processes[:_PLACES_STORED])
    return Finding(
        kind=fault.kind,
        ranks=tuple(rank for rank in ranks if rank is not None),
        pods=tuple(host.pod for host in hosts),
        nodes=tuple(host.node for host in hosts),
        port=fault.port,
        likely=fault.likely or None,
        loss=fault.loss,
        first_step=first,
        last_step=last if fault.ended else None,
        since=now,
        found_after_ms=round(lasted_ms),
        until=now if fault.ended else None,
        cost_ms=round(fault.cost_ms),
        evidence=fault.evidence,
    )
