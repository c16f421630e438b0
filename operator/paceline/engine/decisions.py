"""Turns what one pass has changed into decisions, those to do nothing included."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from paceline.api.account import HELD, NOT_TRIED, SKIPPED, Decision
from paceline.api.job import RemedyAvailability, TrainingJobStatus
from paceline.api.remediation import Remediation, RemediationPhase
from paceline.remedies.rebalance_batch import NO_CONSENT
from paceline.remedies.reroute import NOT_DATA_PARALLEL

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
    for remedy in newly_passed_over(old, new):
        if remedy.reason not in (NO_CONSENT, NOT_DATA_PARALLEL):  # then nothing was decided
            yield Decision(
                time=now,
                action=SKIPPED,
                remedy=remedy.name,
                reason="Declined" if remedy.available else "Unavailable",
                message=f"{NOT_TRIED}{remedy.reason}.",
            )


def newly_passed_over(old: TrainingJobStatus, new: TrainingJobStatus) -> list[RemedyAvailability]:
    said = {remedy.gist for remedy in old.remedies if old.findings}
    return [each for each in new.remedies if new.findings and each.reason and each.gist not in said]


def _unexplained(status: TrainingJobStatus) -> bool:
    return any(condition.reason == "PlaceUnknown" for condition in status.conditions)
