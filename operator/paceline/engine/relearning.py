"""Gives up a job's baseline, which otherwise never rises."""

from paceline.api.base import Event
from paceline.api.diagnosis import FindingKind
from paceline.api.job import RELEARN_ANNOTATION, TrainingJob, TrainingJobStatus
from paceline.detect.base import RELEARNING_STEPS
from paceline.detect.findings import Diagnosis


def relearn(
    job: TrainingJob, diagnosis: Diagnosis
) -> tuple[TrainingJobStatus, Diagnosis, Event | None]:
    """With an Event if it has. The caller must then forget the job's telemetry."""
    status, asked = job.status, job.metadata.annotations.get(RELEARN_ANNOTATION)
    faults = [
        f
        for f in (*status.findings, *diagnosis.findings)
        if f.pods or f.kind is not FindingKind.COMPUTE
    ]
    # A lack of CPU holds findings back, so their absence then says nothing of the workload.
    has_other_cause = bool(faults or diagnosis.short_of_cpu)
    if asked and asked != status.relearned:
        status, why = status.replace(relearned=asked), "as asked"
    elif diagnosis.pace and diagnosis.pace.workload_grew and not has_other_cause:
        why = f"since all ranks have computed longer for {RELEARNING_STEPS} steps"
    else:
        return status, diagnosis, None
    was = f" It was {status.baseline.step_ms:.0f} ms." if status.baseline else ""
    event = Event("Relearning", f"The healthy step time is being learned again, {why}.{was}")
    return status, Diagnosis(None, past=diagnosis.past, heard=True), event
