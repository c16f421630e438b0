"""Runs the collective detector on a live job, and carries its findings on from look to look."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from statistics import median

from paceline.api.diagnosis import Baseline, Finding, FindingKind
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.collective import Fault, Verdict, find_faults
from paceline.detect.collective.ports import with_port
from paceline.detect.collective.precheck import steady_steps_ms
from paceline.detect.diagnosis import PAST_STORED, Diagnosis
from paceline.telemetry.nccl.attempts import split_attempts
from paceline.telemetry.nccl.cadence import step_lengths_ms
from paceline.telemetry.nccl.timeline import Timeline, build_timeline, common_part
from paceline.telemetry.sources.steps import patience
from paceline.telemetry.store import GangWindow

_LEARNING_STEPS = 12
_LAG_STEPS = 4
"""A slow job is not called unexplained before the detector has had this many more to go on."""
_CLEARLY_FASTER = 0.95
_RESTATED_AT = 0.25
_KINDS_STORED, _PLACES_STORED = 32, 16


def diagnose_gang(
    gang: GangWindow, before: Diagnosis, policy: StragglerPolicySpec, now: datetime
) -> Diagnosis:
    steady = steady_steps_ms(gang, before, policy)
    learning = not gang.arrived and len(gang.step_ms) < _LEARNING_STEPS
    timeline = None if steady or learning else _current_timeline(gang)
    steps_ms = steady or _recent_steps_ms(gang, timeline)
    steps_ms = steps_ms[-policy.persistence.steps - _LAG_STEPS :]
    usual_ms = median(steps_ms[-policy.persistence.steps :]) if steps_ms else 0
    if gang.last_heard is None or now - gang.last_heard > patience(usual_ms):
        return before

    def with_pace(diagnosis: Diagnosis) -> Diagnosis:
        assert diagnosis.baseline
        slow = [ms >= diagnosis.baseline.step_ms * (1 + policy.slowdown_share) for ms in steps_ms]
        lately = slow[-policy.persistence.steps :]
        # If it is still slow, the healthy steps have left the window, or were never in it.
        findings = diagnosis.findings or (before.findings if all(lately) else ())
        diagnosis = replace(diagnosis, slow_at_times=any(lately), slow_throughout=all(slow))
        return replace(diagnosis, findings=findings, heard=True, step_ms=usual_ms)

    if steady:
        return with_pace(before)
    if timeline is None or len(timeline.steps) < _LEARNING_STEPS or not steps_ms:
        return replace(before, heard=True)

    stored = before.baseline
    verdict = find_faults(timeline, policy, stored.operation_ms if stored else None)
    baseline = _better_baseline(stored, verdict)
    seen = [_finding(with_port(f, gang), timeline, gang, baseline, now) for f in verdict.faults]
    findings = (_carried_on(f, before.findings) for f in seen if f.last_step is None)
    ended = [_carried_on(f, before.findings) for f in seen if f.last_step is not None]
    distinct = tuple({finding.identity: finding for finding in findings}.values())
    return with_pace(Diagnosis(baseline, distinct, _with_newly_ended(before.past, ended)))


def _current_timeline(gang: GangWindow) -> Timeline | None:
    """Communicators that were rebuilt inside the pods start a new one."""
    attempts = split_attempts(gang.operations)
    attempts.sort(key=lambda attempt: -max(rows.logged_us[-1] for rows in attempt.values()))
    return next(map(common_part, filter(None, map(build_timeline, attempts))), None)


def _recent_steps_ms(gang: GangWindow, timeline: Timeline | None) -> Sequence[float]:
    if gang.step_ms or timeline is None or not timeline.tells_time:
        return gang.step_ms
    return step_lengths_ms(timeline.clock_steps, timeline.clock_us)


def _better_baseline(known: Baseline | None, verdict: Verdict) -> Baseline:
    """It never rises, so a lasting fault stays a fault."""
    if known and (verdict.faults or verdict.healthy_step_ms > _CLEARLY_FASTER * known.step_ms):
        return known
    longest = sorted(verdict.healthy_operation_ms.items(), key=lambda kind: -kind[1])
    return Baseline(
        step_ms=max(0.001, round(verdict.healthy_step_ms, 3)),
        operation_ms={kind: round(ms, 3) for kind, ms in longest[:_KINDS_STORED]},
    )


def _finding(
    fault: Fault, timeline: Timeline, gang: GangWindow, baseline: Baseline, now: datetime
) -> Finding:
    assert fault.span
    first, last, latest = map(int, timeline.steps[[fault.span.start, fault.span.stop - 1, -1]])
    lasted_ms = (latest - first + 1) * baseline.step_ms + (last - first + 1) * fault.cost_ms
    hosts = list(dict.fromkeys(gang.hosts[name] for name in fault.hosts))[:_PLACES_STORED]
    return Finding(
        kind=fault.kind,
        ranks=tuple(gang.ranks[p] for p in fault.processes[:_PLACES_STORED] if p in gang.ranks),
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


def _carried_on(seen: Finding, known: Sequence[Finding]) -> Finding:
    """Findings are stored in the job's status, so their figures follow only a real move."""
    for old in known:
        # Counters may fall quiet for a moment. That does not make a known place unknown.
        same_place = old.pods == seen.pods or (old.kind is FindingKind.NETWORK and not seen.pods)
        if old.kind is seen.kind and same_place:
            moved = not old.cost_is_near(seen.cost_ms or 0, _RESTATED_AT)
            surer = bool(seen.pods) and bool(old.likely) and not seen.likely
            kept = seen if surer or (moved and old.pods == seen.pods) else old
            return kept.replace(
                since=old.since,
                found_after_ms=old.found_after_ms,
                first_step=old.first_step,
                last_step=seen.last_step,
                until=seen.until,
            )
    return seen


def _with_newly_ended(past: tuple[Finding, ...], ended: list[Finding]) -> tuple[Finding, ...]:
    """An ended fault stays in the window for many looks, and must be recorded once."""

    def recorded(finding: Finding) -> bool:
        return any(
            (old.last_step or 0) >= (finding.first_step or 0)
            and (len(past) == PAST_STORED or old.kind is finding.kind)
            for old in past
        )

    return (*past, *(finding for finding in ended if not recorded(finding)))[-PAST_STORED:]
