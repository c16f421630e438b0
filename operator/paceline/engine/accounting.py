"""Keeps count of the time that faults cost a job, and that remedies win back."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from paceline.api.account import TimeAccount
from paceline.api.diagnosis import FindingKind, Health
from paceline.api.job import TrainingJobStatus
from paceline.api.remediation import SLOWER, Remediation, RemediationPhase
from paceline.remedies import REMEDIES

_REAL_MOVE = 0.05
# Once a job has left a node or a path, nothing shows how long the fault there would have lasted.
_UNMEASURED_CREDIT = timedelta(hours=1)


def time_account(
    status: TrainingJobStatus,
    step_ms: float | None,
    remediations: Sequence[Remediation],
    now: datetime,
) -> TimeAccount | None:
    """It changes only when a rate really moves, since it is stored."""
    losing, speedup, horizons = 0.0, 1.0, []
    if any(finding.kind is FindingKind.HANG for finding in status.findings):
        losing = 1.0
    elif step_ms and status.baseline and status.health is not Health.HEALTHY:
        losing = max(0.0, 1 - status.baseline.step_ms / step_ms)
    for remediation in (r for r in remediations if r.phase is RemediationPhase.ACTIVE):
        if not (step_ms and (state := remediation.status) and state.result):
            continue
        if any(f.quiet_since and remediation.answers(f) for f in status.findings):
            continue
        if REMEDIES[remediation.spec.remedy].hides_cause:
            if (horizon := state.last_transition_time + _UNMEASURED_CREDIT) <= now:
                continue
            horizons.append(horizon)
        with_ms = step_ms if state.reason == SLOWER else state.result.step_ms
        speedup *= max(1, state.result.without_remedy_ms / max(1, with_ms))

    old, until = status.time_account or TimeAccount(as_of=now), min(horizons, default=None)
    rates = round(losing, 3), round(speedup - 1, 3)
    moves = zip(rates, (old.losing, old.winning), strict=True)
    steady = all(abs(new - was) < _REAL_MOVE and bool(new) == bool(was) for new, was in moves)
    if steady and until == old.winning_until:
        return status.time_account
    return old.at(now).replace(losing=rates[0], winning=rates[1], winning_until=until)
