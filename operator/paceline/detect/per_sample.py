"""Judges ranks by their time for each sample, while a job's samples are rebalanced.

Waits then no longer say who is slow: a rank that has given samples away is on time, and its peers
work longer.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from statistics import median

from paceline.api.diagnosis import Baseline, Finding, FindingKind
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.base import Candidate, Detection, Detector, Prior, unchanged
from paceline.telemetry.batches import BatchStep
from paceline.telemetry.sources.steps import Window
from paceline.telemetry.store import Telemetry

_CLOSES_AT = 0.5
"""Of the slowdown threshold."""
_STEPS_AFTER = 8
"""Waits need this many ordinary steps to be compared again."""


class PerSampleDetector:
    """It stands in for another detector's `Compute` findings, and leaves it the rest."""

    def __init__(self, by_waits: Detector) -> None:
        self._by_waits = by_waits

    def owns(self, finding: Finding) -> bool:
        return self._by_waits.owns(finding)

    def detect(
        self, telemetry: Telemetry, prior: Prior, policy: StragglerPolicySpec, now: datetime
    ) -> Detection | None:
        seen, window = self._by_waits.detect(telemetry, prior, policy, now), telemetry.window
        latest = window.steps[-1] if window else None
        if not (seen and window and latest and latest.batch and latest.directive.generation):
            return seen
        since = latest.directive.since_step
        others = [c for c in seen.candidates if c.finding.kind is not FindingKind.COMPUTE]
        lately = (step for step in window.steps if step.number >= latest.number - _STEPS_AFTER)
        if not any(step.batch and step.batch.rebalanced for step in lately):
            # The waits of rebalanced steps stay in view for a while, as faults that have ended.
            sound = (c for c in seen.candidates if (c.finding.last_step or math.inf) > since + 1)
            return replace(seen, candidates=[*others, *(c for c in sound if c not in others)])
        known = [finding for finding in prior.findings if finding.kind is FindingKind.COMPUTE]
        judged = _candidates(window, known, seen.baseline, policy, now)
        return replace(seen, candidates=[*others, *judged])


def _candidates(
    window: Window,
    known: Sequence[Finding],
    baseline: Baseline | None,
    policy: StragglerPolicySpec,
    now: datetime,
) -> Iterator[Candidate]:
    steps = window.steps[-policy.persistence.steps - 1 :]
    timed = [step.batch for step in steps if step.batch and step.batch.slowness]
    if len(timed) <= policy.persistence.steps or not baseline:
        yield from unchanged(known)
        return
    tolerated_ms = baseline.step_ms * policy.slowdown_share

    def costs_ms(ranks: Sequence[int]) -> list[float]:
        return [max(_cost_ms(batch, rank) for rank in ranks) for batch in timed]

    for finding in known:
        if not finding.ranks or max(finding.ranks) >= steps[-1].ranks:
            continue
        costs = costs_ms(finding.ranks)
        if max(costs[1:]) >= _CLOSES_AT * tolerated_ms:
            seen = finding.replace(
                cost_ms=round(median(costs)), evidence=_evidence(timed, finding.ranks)
            )
            yield Candidate(seen, opens=False, updates=min(costs) >= _CLOSES_AT * tolerated_ms)
    named = {pod for finding in known for pod in finding.pods}
    for rank, host in window.hosts.items():
        if host.pod not in named and min(costs := costs_ms([rank])) >= tolerated_ms:
            yield Candidate(
                Finding(
                    kind=FindingKind.COMPUTE,
                    ranks=(rank,),
                    pods=(host.pod,),
                    nodes=(host.node,),
                    first_step=steps[0].number,
                    since=now,
                    found_after_ms=round(sum(step.duration_ms for step in steps)),
                    cost_ms=round(median(costs)),
                    evidence=_evidence(timed, [rank]),
                )
            )


def _cost_ms(batch: BatchStep, rank: int) -> float:
    return (batch.slowness[rank] - 1) * batch.compute_ms


def _evidence(batches: Sequence[BatchStep], ranks: Sequence[int]) -> str:
    factor = median(max(batch.slowness[rank] for rank in ranks) for batch in batches)
    return f"a sample takes it {factor:.2f} times as long as its peers"
