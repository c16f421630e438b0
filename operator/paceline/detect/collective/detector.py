"""Runs the search for late ranks and slow transfers over a job's recent operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from statistics import median

from paceline.api.diagnosis import Baseline, Finding
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.base import RELEARNING_STEPS, Candidate, Detection, Pace, Prior, unchanged
from paceline.detect.collective.faults import Fault
from paceline.detect.collective.ports import with_port
from paceline.detect.collective.precheck import steady_steps_ms
from paceline.detect.collective.search import LEAST_STEPS, Verdict, find_faults
from paceline.telemetry.nccl.attempts import split_attempts
from paceline.telemetry.nccl.cadence import step_lengths_ms
from paceline.telemetry.nccl.timeline import Timeline, build_timeline, common_part
from paceline.telemetry.sources.steps import patience
from paceline.telemetry.store import Telemetry

_LEARNING_STEPS = 12
_LAG_STEPS = 4
"""A slow job is not called unexplained before the detector has had this many more to go on."""
_CLEARLY_FASTER = 0.95
_KINDS_STORED, _PLACES_STORED = 32, 16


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
        pipeline = bool((step and step.pipeline) or (baseline and baseline.forward_ms))
        # A pipeline's stages reach the gradient sync at different times, so only Inspector will do.
        if not last_heard or (pipeline and not (baseline and telemetry.inspector.operations)):
            return None
        steady = steady_steps_ms(telemetry, prior, policy)
        timeline = None if steady else _current_timeline(telemetry)
        steps_ms = steady or _steps_ms(telemetry, timeline)
        if now - last_heard > patience(_recent_ms(steps_ms, policy)):
            return None
        if steady and baseline:
            pace = _pace(telemetry, steps_ms, baseline, policy)
            return Detection(baseline, unchanged(prior.findings), pace)
        least_steps = LEAST_STEPS if telemetry.complete else _LEARNING_STEPS
        if not (
            timeline and len(timeline.steps) >= least_steps and (steps_ms or telemetry.complete)
        ):
            return Detection(baseline, unchanged(prior.findings))

        verdict = find_faults(timeline, policy, baseline.operation_ms if baseline else None)
        # A remedy's pace is not the job's own, which would look slow when it is withdrawn.
        if not (baseline and step and step.directive.generation):
            baseline = _better_baseline(baseline, verdict)
        faults = (with_port(fault, telemetry) for fault in verdict.faults)
        candidates = [Candidate(_finding(f, timeline, telemetry, baseline, now)) for f in faults]
        pace = _pace(telemetry, steps_ms or [baseline.step_ms], baseline, policy)
        if all(c.finding.until for c in candidates) and all(
            _slow(steps_ms[-policy.persistence.steps :], baseline, policy)
        ):
            # The healthy steps have left the window, or were never in it.
            candidates += unchanged(prior.findings)
        return Detection(baseline, candidates, pace, workings=Comparison(timeline, verdict))


def _current_timeline(telemetry: Telemetry) -> Timeline | None:
    """Communicators that were rebuilt inside the pods start a new one."""
    if not telemetry.inspector.operations and len(telemetry.heartbeats.step_ms) < _LEARNING_STEPS:
        return None
    if telemetry.complete:
        return build_timeline(telemetry.operations)
    attempts = split_attempts(telemetry.operations)
    attempts.sort(key=lambda attempt: -max(rows.logged_us[-1] for rows in attempt.values()))
    return next(map(common_part, filter(None, map(build_timeline, attempts))), None)


def _steps_ms(telemetry: Telemetry, timeline: Timeline | None) -> Sequence[float]:
    if telemetry.heartbeats.step_ms or timeline is None or not timeline.tells_time:
        return telemetry.heartbeats.step_ms
    return step_lengths_ms(timeline.clock_steps, timeline.clock_us)


def _recent_ms(steps_ms: Sequence[float], policy: StragglerPolicySpec) -> float:
    return median(steps_ms[-policy.persistence.steps :] or [0])


def _slow(steps_ms: Sequence[float], baseline: Baseline, policy: StragglerPolicySpec) -> list[bool]:
    return [ms >= baseline.step_ms * (1 + policy.slowdown_share) for ms in steps_ms]


def _pace(
    telemetry: Telemetry, steps_ms: Sequence[float], baseline: Baseline, policy: StragglerPolicySpec
) -> Pace:
    steps_ms = steps_ms[-max(RELEARNING_STEPS, policy.persistence.steps + _LAG_STEPS) :]
    slow = _slow(steps_ms, baseline, policy)
    # Where waits are timed, a rise in them is a finding. Elsewhere it would pass for compute.
    times_waits = bool(telemetry.inspector.operations) or telemetry.heartbeats.times_sync
    return Pace(
        step_ms=_recent_ms(steps_ms, policy),
        steps_ms=steps_ms,
        slow_at_times=any(slow[-policy.persistence.steps :]),
        slow_throughout=all(slow[-policy.persistence.steps - _LAG_STEPS :]),
        workload_grew=times_waits and sum(slow[-RELEARNING_STEPS:]) == RELEARNING_STEPS,
    )


def _better_baseline(known: Baseline | None, verdict: Verdict) -> Baseline:
    longest = sorted(verdict.healthy_operation_ms.items(), key=lambda kind: -kind[1])
    operation_ms = {kind: round(ms, 3) for kind, ms in longest[:_KINDS_STORED]}
    if known and known.forward_ms:  # a pipeline times its own steps
        return known if known.operation_ms else known.replace(operation_ms=operation_ms)
    if known and (verdict.faults or verdict.healthy_step_ms > _CLEARLY_FASTER * known.step_ms):
        return known
    return Baseline(
        step_ms=max(0.001, round(verdict.healthy_step_ms, 3)), operation_ms=operation_ms
    )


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
