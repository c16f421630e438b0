"""Turns what one pass has changed into decisions, those to do nothing included."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from paceline.api.account import HELD, NOT_TRIED, SKIPPED, Decision
from paceline.api.job import TrainingJobStatus
from paceline.api.remediation import Remediation, RemediationPhase

KEPT = 32


def between(
    old: TrainingJobStatus,
    new: TrainingJobStatus,
    before: Sequence[Remediation],
    after: Sequence[Remediation],
    now: datetime,
) -> tuple[Decision, ...]:
    made = (*_transitions(before, after, now), *_skips(old, new, now))
    # The job's status is stored first. If a Remediation's then is not, it moves a second time.
    latest = {decision.remediation: decision for decision in old.decisions if decision.remediation}
    return tuple(
        decision
        for decision in made
        if not (last := latest.get(decision.remediation or ""))
        or (last.action, last.message) != (decision.action, decision.message)
    )


def _transitions(
    before: Sequence[Remediation], after: Sequence[Remediation], now: datetime
) -> Iterator[Decision]:
    for old, new in zip(before, after, strict=True):
        if (status := new.status) and status != old.status:
            held = old.status and status.phase is RemediationPhase.PROPOSED
            yield Decision(
                time=now,
                action=HELD if held else status.phase.value,
                remedy=new.spec.remedy,
                remediation=new.metadata.name,
                reason=status.reason,
                message=status.message,
            )


def _skips(old: TrainingJobStatus, new: TrainingJobStatus, now: datetime) -> Iterator[Decision]:
    if _unexplained(new) and not _unexplained(old):
        message = f"{NOT_TRIED}steps are slow, and no cause has been found."
        yield Decision(time=now, action=SKIPPED, reason="PlaceUnknown", message=message)
    for remedy in new.remedies if new.findings else ():
        if remedy.reason and (remedy not in old.remedies or not old.findings):
            yield Decision(
                time=now,
                action=SKIPPED,
                remedy=remedy.name,
                reason="Declined" if remedy.available else "Unavailable",
                message=f"{NOT_TRIED}{remedy.reason}.",
            )


def _unexplained(status: TrainingJobStatus) -> bool:
    return any(condition.reason == "PlaceUnknown" for condition in status.conditions)
