"""Opens a finding when a suspect persists in a slow job, and closes it when its cause is gone."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import takewhile

from paceline.api.diagnosis import Baseline, Finding, FindingKind
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.diagnosis import Diagnosis
from paceline.detect.pipeline.baseline import fits, learn
from paceline.detect.pipeline.suspects import Suspect, suspects
from paceline.telemetry.sources.steps import Host, Window, typical_step_ms
from paceline.telemetry.steps import Step

# Shares of the slowdown threshold that one suspect must cost. The gap keeps findings steady.
_OPENS_AT = 0.5
_CLOSES_AT = 0.25
# Findings are stored in the job's status, so their figures follow only a real move.
_RESTATED_AT = 0.25


def diagnose_pipeline(
    window: Window,
    baseline: Baseline | None,
    known: tuple[Finding, ...],
    policy: StragglerPolicySpec,
    now: datetime,
) -> Diagnosis:
    if baseline and not fits(baseline, window.steps[-1]):
        baseline, known = None, ()
    if not known:
        baseline = learn(window, baseline)
    recent = window.steps[-policy.persistence.steps :]
    if baseline is None or len(recent) < policy.persistence.steps:
        return Diagnosis(baseline, known)

    tolerated_ms = baseline.step_ms * policy.slowdown_share
    slow_from_ms = baseline.step_ms + tolerated_ms
    open_findings = {(finding.kind, finding.ranks): finding for finding in known}
    findings = []
    for place, sightings in _sightings(recent, baseline, window.hosts).items():
        finding = open_findings.get(place)
        persistent = len(sightings) == len(recent) and (
            sightings[0].cost_ms >= _OPENS_AT * tolerated_ms
        )
        typical = sightings[len(sightings) // 2]
        if finding is None:
            if persistent and all(step.duration_ms >= slow_from_ms for step in recent):
                slow = takewhile(lambda s: s.duration_ms >= slow_from_ms, reversed(window.steps))
                lasted_ms = round(sum(step.duration_ms for step in slow))
                findings.append(_finding(typical, window, now, lasted_ms))
        elif persistent and not finding.cost_is_near(typical.cost_ms, _RESTATED_AT):
            findings.append(_finding(typical, window, finding.since, finding.found_after_ms))
        elif sightings[-1].cost_ms >= _CLOSES_AT * tolerated_ms:
            findings.append(finding)

    slow_unaided = [
        step.duration_ms >= slow_from_ms and step.directed_order is None
        for step in window.steps[-len(recent) - 1 :]
    ]
    return Diagnosis(
        baseline,
        tuple(sorted(findings, key=lambda finding: finding.identity)),
        step_ms=typical_step_ms(recent),
        slow_at_times=any(slow_unaided[-len(recent) :]),
        slow_throughout=all(slow_unaided),
    )


def _sightings(
    steps: Sequence[Step], baseline: Baseline, hosts: Mapping[int, Host]
) -> dict[tuple[FindingKind, tuple[int, ...]], list[Suspect]]:
    """For each place, the steps in which it was a suspect, cheapest first."""
    found = (s for step in steps if step.pipeline for s in suspects(step.pipeline, baseline))
    seen = [_placed(suspect, hosts) for suspect in found]
    by_place = defaultdict(list)
    for suspect in sorted(seen, key=lambda suspect: suspect.cost_ms):
        by_place[suspect.kind, suspect.ranks].append(suspect)
    return by_place


def _placed(suspect: Suspect, hosts: Mapping[int, Host]) -> Suspect:
    """Ranks that cannot be told apart are named only if they share a node."""
    if not suspect.inseparable:
        return suspect
    (stage,), count = suspect.stages, len(suspect.ranks)
    evidence = f"{count} ranks of stage {stage} wait for one another, and {suspect.evidence}"
    if len({hosts[rank].node for rank in suspect.ranks}) > 1:
        return replace(suspect, stages=(), ranks=(), evidence=evidence)
    return replace(suspect, evidence=evidence)


def _finding(suspect: Suspect, window: Window, since: datetime, lasted_ms: int | None) -> Finding:
    ranks = suspect.ranks
    hosts = [window.hosts[rank] for rank in (ranks[:1] if suspect.inseparable else ranks)]
    return Finding(
        kind=suspect.kind,
        stages=suspect.stages,
        ranks=ranks,
        pods=tuple(host.pod for host in hosts),
        nodes=tuple(host.node for host in hosts),
        loss=suspect.loss,
        since=since,
        found_after_ms=lasted_ms,
        cost_ms=round(suspect.cost_ms),
        evidence=suspect.evidence,
    )
