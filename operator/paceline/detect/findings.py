"""Runs every detector, and merges, opens and closes the job's findings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from paceline.api.diagnosis import Baseline, Finding, FindingKind
from paceline.api.job import TrainingJobStatus
from paceline.api.policy import StragglerPolicySpec
from paceline.api.units import span
from paceline.detect.base import Candidate, Detector, Pace, Prior
from paceline.detect.collective.detector import CollectiveDetector
from paceline.detect.contention import explains, short_of_cpu
from paceline.detect.flapping import follow_flapping
from paceline.detect.hang import HangDetector
from paceline.detect.per_sample import PerSampleDetector
from paceline.detect.pipeline.detector import PipelineDetector
from paceline.detect.probes import ProbeDetector
from paceline.detect.start_check import is_from_the_start
from paceline.telemetry.store import Telemetry

DETECTORS: tuple[Detector, ...] = (
    HangDetector(),
    PipelineDetector(),
    ProbeDetector(PerSampleDetector(CollectiveDetector())),
)
"""The most direct evidence first. A later one adds only what the earlier ones leave unexplained."""

_PAST_STORED, _REMEMBERED = 5, timedelta(hours=1)
# Findings are stored in the job's status, so their figures follow only a real move.
_UPDATED_AT = 0.25


@dataclass(frozen=True)
class Diagnosis:
    baseline: Baseline | None
    findings: tuple[Finding, ...] = ()
    past: tuple[Finding, ...] = ()
    heard: bool = False
    """False while any rank's telemetry is missing."""
    pace: Pace | None = None
    """None while there are too few steps to judge, and in a hang."""
    workings: object = None
    short_of_cpu: tuple[str, ...] = ()
    """The nodes whose ranks wait for a CPU, if that is why steps are slow."""


def diagnose(
    telemetry: Telemetry, status: TrainingJobStatus, policy: StragglerPolicySpec, now: datetime
) -> Diagnosis:
    known = tuple(finding for finding in status.findings if not finding.path)
    flapping = [finding for finding in known if finding.episodes]
    past = tuple(f for f in status.past_findings if now - (f.until or f.since) < _REMEMBERED)
    diagnosis = Diagnosis(status.baseline, past=past)
    for detector in DETECTORS:
        own = tuple(f for f in known if detector.owns(f) and not f.quiet_since)
        prior = Prior(diagnosis.baseline, own, [f for f in flapping if f.quiet_since])
        if not (seen := detector.detect(telemetry, prior, policy, now)):
            diagnosis = replace(diagnosis, findings=(*diagnosis.findings, *own))
            continue
        earlier = replace(diagnosis, baseline=seen.baseline)
        candidates = list(_adding_to(earlier, prior.quiet, seen.candidates))
        found, ended = _tracked(candidates, own, telemetry, now)
        diagnosis = Diagnosis(
            seen.baseline,
            _most_precise((*diagnosis.findings, *found)),
            (*diagnosis.past, *(f for f in ended if not _recorded(f, (*past, *flapping)))),
            diagnosis.heard or seen.heard,
            diagnosis.pace or seen.pace,
            diagnosis.workings or seen.workings,
        )

    if not diagnosis.heard:
        return Diagnosis(status.baseline, () if _expired(status, now) else known, past)
    window = span(policy.flap_window)
    findings, past = follow_flapping(known, diagnosis.findings, diagnosis.past, window, now)
    diagnosis = replace(diagnosis, findings=findings, past=past[-_PAST_STORED:])
    hangs = any(finding.kind is FindingKind.HANG for finding in diagnosis.findings)
    if hangs:
        return replace(diagnosis, pace=None)
    pace, baseline = diagnosis.pace, diagnosis.baseline
    if pace and baseline and pace.slow_at_times and not diagnosis.findings:
        lost_ms = max(pace.step_ms - baseline.step_ms, baseline.step_ms * policy.slowdown_share)
        return replace(diagnosis, short_of_cpu=short_of_cpu(telemetry.heartbeats, lost_ms))
    return diagnosis


def _most_precise(findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
    """A pipeline cannot tell apart the ranks that share a stage's work, and their waits can."""
    named = any(f.kind is FindingKind.COMPUTE and f.pods and f.first_step for f in findings)
    return tuple(f for f in findings if f.pods or not (named and f.kind is FindingKind.COMPUTE))


def _adding_to(
    earlier: Diagnosis, quiet: Sequence[Finding], candidates: Sequence[Candidate]
) -> Iterator[Candidate]:
    """One fault may show to several detectors, and must be reported once."""
    slowing = [finding for finding in earlier.findings if finding.kind is not FindingKind.HANG]
    named = {pod for finding in slowing for pod in finding.pods}
    for candidate in candidates:
        finding = candidate.finding
        if slowing and (finding.likely or not finding.pods or named & set(finding.pods)):
            continue
        if any(_is_trace_of(finding, closed) for closed in (*earlier.past, *quiet)):
            candidate = replace(candidate, opens=False)
        if earlier.pace and earlier.baseline:
            placed = (f for f in slowing if f.pods or finding.kind is not FindingKind.COMPUTE)
            explained_ms = earlier.baseline.step_ms + sum(f.cost_ms or 0 for f in placed)
            if finding.until or earlier.pace.step_ms < explained_ms + (finding.cost_ms or 0) / 2:
                candidate = replace(candidate, opens=False)
        yield candidate


def _is_trace_of(finding: Finding, closed: Finding) -> bool:
    """Whether the ranks' waits still show, with no place, a fault that the pipeline has closed."""
    closed_at = closed.quiet_since or closed.until
    is_alike = bool(closed.stages) and closed.kind is finding.kind and not finding.pods
    return is_alike and closed_at is not None and finding.began < closed_at


def _tracked(
    candidates: Sequence[Candidate], known: Sequence[Finding], telemetry: Telemetry, now: datetime
) -> tuple[list[Finding], list[Finding]]:
    """One detector's open findings, and those that have ended."""
    found, ended = dict[object, Finding](), dict[object, Finding]()
    continued: list[Finding] = []
    for candidate in candidates:
        old = next((f for f in known if _same_fault(f, candidate.finding)), None)
        continued += [old] if old else []
        if old or (candidate.opens and not _for_want_of_cpu(candidate.finding, telemetry)):
            finding = _continued(old, candidate) if old else candidate.finding
            (ended if finding.until else found)[finding.identity] = finding
    gone = (f.replace(until=now) for f in known if f not in continued)
    return list(found.values()), [*(f for key, f in ended.items() if key not in found), *gone]


def _for_want_of_cpu(finding: Finding, telemetry: Telemetry) -> bool:
    return finding.kind is not FindingKind.HANG and explains(finding, telemetry.heartbeats)


def _same_fault(known: Finding, seen: Finding) -> bool:
    # Counters may fall quiet for a moment. That does not make a known place unknown.
    # And a place that is found later belongs to the fault that had none.
    unplaced = seen.kind is known.kind is not FindingKind.HANG and not (seen.pods and known.pods)
    unplaced &= seen.kind is FindingKind.NETWORK or seen.first_step is not None
    unplaced |= seen.kind is known.kind is FindingKind.HANG and not known.pods
    # Noise can move a likely link one place along its ring.
    unplaced |= bool(seen.likely and known.likely and set(seen.pods) & set(known.pods))
    # A probe may move a fault to a surer place.
    unplaced |= bool(seen.extent) and (seen.kind, seen.since) == (known.kind, known.since)
    # An ended fault stays in the window for a while, and a new one may begin at its place.
    earlier = seen.last_step is not None and seen.last_step < (known.first_step or 0)
    return not earlier and (unplaced or seen.replace(since=known.since).identity == known.identity)


def _continued(known: Finding, candidate: Candidate) -> Finding:
    seen = candidate.finding
    if candidate.is_another:
        return seen
    moved = not known.cost_is_near(seen.cost_ms or 0, _UPDATED_AT) and known.pods == seen.pods
    surer = seen.pods and (not known.pods or (known.likely and not seen.likely))
    is_placed_anew = seen.extent is not None and seen.pods != known.pods
    surer = surer or seen.extent != known.extent or is_placed_anew
    return (seen if candidate.updates and (moved or surer) else known).replace(
        since=known.since,
        found_after_ms=known.found_after_ms,
        first_step=known.first_step,
        gpu=known.gpu,
        last_step=seen.last_step,
        until=seen.until,
    )


def _recorded(ended: Finding, past: Sequence[Finding]) -> bool:
    """A detector that goes by step numbers reports an ended fault for many passes."""
    if (first_step := ended.first_step) is None:
        return False

    def overlaps(old: Finding) -> bool:
        if is_from_the_start(old):  # a probe may have closed it, which counts no steps
            return ended.began < (old.until or old.since)
        return (old.last_step or old.first_step or -1) >= first_step

    return any(
        overlaps(old) and (len(past) >= _PAST_STORED or old.kind is ended.kind) for old in past
    )


def _expired(status: TrainingJobStatus, now: datetime) -> bool:
    """After a long silence. A pipeline's findings never expire, since a plan may rest on them."""
    since = (c.last_transition_time for c in status.conditions if c.reason == "NoTelemetry")
    pipeline = status.baseline and status.baseline.forward_ms
    return now - next(since, now) > _REMEMBERED and not pipeline
