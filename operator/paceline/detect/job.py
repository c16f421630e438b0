"""Diagnoses a running job from the best telemetry that it has."""

from dataclasses import replace
from datetime import datetime, timedelta

from paceline.api.diagnosis import FindingKind
from paceline.api.job import TrainingJobStatus
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.collective.detector import diagnose_gang
from paceline.detect.diagnosis import PAST_STORED, Diagnosis
from paceline.detect.hang import find_hang
from paceline.detect.pipeline.detector import diagnose_pipeline
from paceline.telemetry.sources.steps import Window
from paceline.telemetry.store import GangWindow

_REMEMBERED = timedelta(hours=1)


def diagnose_job(
    status: TrainingJobStatus,
    window: Window | None,
    gang: GangWindow | None,
    policy: StragglerPolicySpec,
    now: datetime,
) -> Diagnosis:
    known_hang = next((f for f in status.findings if f.kind is FindingKind.HANG), None)
    known = tuple(finding for finding in status.findings if finding is not known_hang)
    past = tuple(f for f in status.past_findings if now - (f.until or f.since) < _REMEMBERED)
    was_a_pipeline = bool(status.baseline and status.baseline.forward_ms)

    diagnosis = Diagnosis(status.baseline, known, past, heard=False)
    if window and (window.steps[-1].pipeline or not gang):
        diagnosis = diagnose_pipeline(window, status.baseline, known, policy, now)
        lasting = {finding.identity for finding in diagnosis.findings}
        ended = (f.replace(until=now) for f in known if f.identity not in lasting)
        diagnosis = replace(diagnosis, past=(*past, *ended)[-PAST_STORED:])
    elif gang and not was_a_pipeline:
        diagnosis = diagnose_gang(gang, diagnosis, policy, now)
        if status.baseline and window and window.steps[-1].directive.generation:
            # A remedy's pace is not the job's own, which would look slow when it is withdrawn.
            diagnosis = replace(diagnosis, baseline=status.baseline)

    if hang := gang and find_hang(gang, known_hang, policy, now):
        return replace(diagnosis, findings=(hang, *diagnosis.findings), heard=True, step_ms=None)
    if diagnosis.heard:
        return diagnosis
    # Silence proves nothing, so findings stay. Only those that a remedy may rest on stay for good.
    since = (c.last_transition_time for c in status.conditions if c.reason == "NoTelemetry")
    expired = now - next(since, now) > _REMEMBERED and not was_a_pipeline
    return replace(diagnosis, findings=() if expired else status.findings)
