"""The operator's Prometheus metrics."""

from prometheus_client import Counter, Gauge

from paceline.api.diagnosis import Health
from paceline.api.job import TrainingJob

STATUS_WRITES = Counter("paceline_status_writes", "Writes to a status.", ["kind"])
RECONCILE_ERRORS = Counter("paceline_reconcile_errors", "Passes over a job that must be retried.")
DROPPED_RECORDS = Counter("paceline_dropped_records", "Records that were not used.", ["reason"])
TRANSITIONS = Counter(
    "paceline_remediation_transitions", "Remediations entering a phase.", ["remedy", "phase"]
)

_JOB = ["namespace", "trainingjob"]
_STEP = Gauge("paceline_job_step_seconds", "The recent step time.", _JOB)
_BASELINE = Gauge("paceline_job_baseline_step_seconds", "The healthy step time.", _JOB)
_HEALTH = Gauge("paceline_job_health", "1 for the job's health, else 0.", [*_JOB, "health"])


def show_job(job: TrainingJob, step_ms: float | None) -> None:
    labels, status = (job.metadata.namespace, job.metadata.name), job.status
    baseline_ms = status.baseline.step_ms if status.baseline else None
    for gauge, ms in (_STEP, step_ms), (_BASELINE, baseline_ms):
        if ms is None:
            gauge.remove(*labels)
        else:
            gauge.labels(*labels).set(ms / 1000)
    for health in Health:
        _HEALTH.labels(*labels, health).set(health is status.health)


def forget_job(namespace: str, name: str) -> None:
    _STEP.remove(namespace, name)
    _BASELINE.remove(namespace, name)
    for health in Health:
        _HEALTH.remove(namespace, name, health)
