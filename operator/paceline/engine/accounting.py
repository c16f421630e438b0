"""Keeps count of the time that faults cost a job, and that remedies win back."""

from collections.abc import Sequence
from datetime import datetime

from paceline.api.account import TimeAccount
from paceline.api.diagnosis import FindingKind, Health
from paceline.api.job import TrainingJobStatus
from paceline.api.remediation import Remediation, RemediationPhase

_REAL_MOVE = 0.05


def time_account(
    status: TrainingJobStatus,
    step_ms: float | None,
    remediations: Sequence[Remediation],
    now: datetime,
) -> TimeAccount | None:
    """It changes only when a rate really moves, since it is stored."""
    losing, speedup = 0.0, 1.0
    if any(finding.kind is FindingKind.HANG for finding in status.findings):
        losing = 1.0
    elif step_ms and status.baseline and status.health is not Health.HEALTHY:
        losing = max(0.0, 1 - status.baseline.step_ms / step_ms)
    for state in (r.status for r in remediations if r.phase is RemediationPhase.ACTIVE):
        if step_ms and state and state.result:
            speedup *= state.result.without_remedy_ms / max(1, state.result.step_ms)

    old = status.time_account or TimeAccount(as_of=now)
    rates = round(losing, 3), round(speedup - 1, 3)
    moves = zip(rates, (old.losing, old.winning), strict=True)
    if all(abs(new - was) < _REAL_MOVE and bool(new) == bool(was) for new, was in moves):
        return status.time_account
    return old.at(now).replace(losing=rates[0], winning=rates[1])
