"""The fleet's breaker. When much goes wrong at once, the cause is no one job's, or is Paceline."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from paceline.api.diagnosis import Health
from paceline.api.fleet import FleetBrakes
from paceline.api.job import JobPhase, TrainingJobStatus
from paceline.api.remediation import Remediation
from paceline.api.units import in_words

_RESTATED_AFTER = timedelta(minutes=1)


@dataclass(frozen=True)
class BreakerLimits:
    degraded_jobs: int = 5
    degraded_share: float = 0.5
    reverts: int = 5
    window: timedelta = timedelta(minutes=30)


def follow_breaker(
    brakes: FleetBrakes,
    jobs: Sequence[TrainingJobStatus],
    remediations: Sequence[Remediation],
    limits: BreakerLimits,
    now: datetime,
) -> FleetBrakes:
    """It closes once it has had no cause for a whole window, or when its key is removed."""
    if brakes.tripped_at and not brakes.breaker:
        brakes = brakes.replace(tripped_at=None, reset_at=now)
    since = max(now - limits.window, brakes.reset_at or now - limits.window)
    if cause := _cause(jobs, remediations, limits, since):
        fresh = brakes.tripped_at and now - brakes.tripped_at < _RESTATED_AFTER
        return brakes if fresh else brakes.replace(breaker=brakes.breaker or cause, tripped_at=now)
    if brakes.tripped_at and now - brakes.tripped_at >= limits.window:
        return brakes.replace(breaker=None, tripped_at=None)
    return brakes


def _cause(
    jobs: Sequence[TrainingJobStatus],
    remediations: Sequence[Remediation],
    limits: BreakerLimits,
    since: datetime,
) -> str | None:
    window = in_words(limits.window)
    running = [job for job in jobs if job.phase is JobPhase.RUNNING]
    degraded = sum(_newly_degraded(job, since) for job in running)
    if degraded >= max(limits.degraded_jobs, limits.degraded_share * len(running)):
        return f"{degraded} of {len(running)} running jobs became degraded within {window}"
    reverted = {
        (r.metadata.namespace, r.spec.job)
        for r in remediations
        if r.status and r.reason == "NoGain" and r.status.last_transition_time > since
    }
    if len(reverted) >= limits.reverts:
        return f"{len(reverted)} jobs had a remedy reverted within {window}"
    return None


def _newly_degraded(job: TrainingJobStatus, since: datetime) -> bool:
    """One bad spine degrades many jobs, and its one cure must not be held for that."""
    return (
        job.health is Health.DEGRADED
        and not any(finding.path for finding in job.findings)
        and any(c.type == "Healthy" and c.last_transition_time > since for c in job.conditions)
    )
