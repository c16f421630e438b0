"""Reports a link or a stage that stays a suspect while the job is slow."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import takewhile

from paceline.api.diagnosis import Baseline, Finding, FindingKind
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.base import RELEARNING_STEPS, Candidate, Detection, Pace, Prior, unchanged
from paceline.detect.pipeline.baseline import fits, learn
from paceline.detect.pipeline.suspects import Suspect, suspects
from paceline.telemetry.sources.base import Host
from paceline.telemetry.sources.steps import Window, typical_step_ms
from paceline.telemetry.steps import Step
from paceline.telemetry.store import Telemetry

# Shares of the slowdown threshold that one suspect must cost. The gap keeps findings steady.
_OPENS_AT, _CLOSES_AT = 0.5, 0.25
# Of a finding's own cost. One odd step with less than this is noise, and does not keep it open.
_TRACE = 0.1

_Place = tuple[FindingKind, tuple[int, ...]]


class PipelineDetector:
    def owns(self, finding: Finding) -> bool:
        return finding.kind is not FindingKind.HANG and finding.first_step is None

    def detect(
        self, telemetry: Telemetry, prior: Prior, policy: StragglerPolicySpec, now: datetime
    ) -> Detection | None:
        window, baseline, known = telemetry.window, prior.baseline, prior.findings
        # Step records without a pipeline give only the pace, which other telemetry gives too.
        others = telemetry.heartbeats.latest or telemetry.inspector.hosts
        if not window or (others and not window.steps[-1].pipeline):
            return None
        if baseline and not fits(baseline, window.steps[-1]):
            baseline, known = None, ()
        if not known:
            baseline = learn(window, baseline)
        recent = window.steps[-policy.persistence.steps :]
        if baseline is None or len(recent) < policy.persistence.steps:
            return Detection(baseline, unchanged(known))

        tolerated_ms = baseline.step_ms * policy.slowdown_share
        candidates = _candidates(window, recent, baseline, tolerated_ms, known, prior.quiet, now)
        found = sorted(candidates, key=lambda candidate: candidate.finding.identity)
        slow = [
            step.duration_ms >= baseline.step_ms + tolerated_ms and step.directed_order is None
            for step in window.steps
        ]
        since = window.steps[-1].number - RELEARNING_STEPS
        lately = sum(step.number > since for step in window.steps)
        pace = Pace(
            step_ms=typical_step_ms(recent),
            steps_ms=[step.duration_ms for step in window.steps],
            slow_at_times=any(slow[-len(recent) :]),
            slow_throughout=all(slow[-len(recent) - 1 :]),
            workload_grew=lately < len(slow)
            and all(slow[-lately:])
            and _only_shared_compute(known, recent[-1]),
        )
        return Detection(baseline, found, pace)


def _candidates(
    window: Window,
    recent: Sequence[Step],
    baseline: Baseline,
    tolerated_ms: float,
    known: Sequence[Finding],
    quiet: Sequence[Finding],
    now: datetime,
) -> Iterator[Candidate]:
    def is_slow(step: Step) -> bool:
        return step.duration_ms >= baseline.step_ms + tolerated_ms

    def lasted_ms(place: _Place) -> int:
        """The job may have been slow for longer, from another fault."""
        slow = list(takewhile(is_slow, reversed(window.steps)))
        seen = (_sightings([step], baseline, window.hosts).get(place) for step in slow)
        count = len(
            list(takewhile(lambda s: s and s[0].cost_ms >= _CLOSES_AT * tolerated_ms, seen))
        )
        own = slow if count + 1 >= len(slow) else slow[:count]  # a fault's first step is mixed
        return round(sum(step.duration_ms for step in own))

    open_places = {(finding.kind, finding.ranks): finding.cost_ms or 0 for finding in known}
    # A plan that is kept between episodes may hide the next one from the step time.
    hidden = {(f.kind, f.ranks) for f in quiet if recent[-1].directed_order}
    for place, sightings in _sightings(recent, baseline, window.hosts).items():
        lasting = len(sightings) == len(recent) and sightings[0].cost_ms >= _OPENS_AT * tolerated_ms
        costly = place in hidden or all(map(is_slow, recent))
        opens = lasting and costly and place not in open_places
        least_ms = max(_CLOSES_AT * tolerated_ms, _TRACE * open_places.get(place, 0))
        if opens or (place in open_places and (lasting or sightings[-1].cost_ms >= least_ms)):
            typical, after_ms = sightings[len(sightings) // 2], lasted_ms(place) if opens else None
            yield Candidate(_finding(typical, window, now, after_ms), opens, updates=lasting)


def _only_shared_compute(findings: Sequence[Finding], step: Step) -> bool:
    """Stages that wait for peers inside their operations would also show a slow network so."""
    replicas = step.pipeline.replicas if step.pipeline else ()
    places = [(finding.kind, finding.ranks) for finding in findings]
    return places == [(FindingKind.COMPUTE, ())] and not any(r.synchronized for r in replicas)


def _sightings(
    steps: Sequence[Step], baseline: Baseline, hosts: Mapping[int, Host]
) -> dict[_Place, list[Suspect]]:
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
