"""A job's health in one word, with the reason."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from paceline.api.diagnosis import Finding, FindingKind, Health
from paceline.api.job import TrainingJobStatus
from paceline.api.remediation import Remediation, Result
from paceline.detect.findings import Diagnosis
from paceline.telemetry.store import Telemetry


@dataclass(frozen=True)
class Verdict:
    health: Health
    reason: str
    message: str


_NO_TELEMETRY = Verdict(
    Health.UNKNOWN,
    "NoTelemetry",
    "No recent step has been heard from every rank. That takes spec.instrument or "
    "NCCL Inspector, and an agent on each of its nodes.",
)
_RECONNECTING = Verdict(
    Health.UNKNOWN, "Reconnecting", "The operator has restarted, and waits for the agents' reports."
)
_UNMATCHED = Verdict(
    Health.UNKNOWN,
    "RanksUnmatched",
    "The ranks' steps cannot be matched with one another, so no rank is named. "
    "Do some ranks step their optimizer more often than others?",
)
_AGENTS_RECONNECT_IN = timedelta(seconds=30)
NOT_RUNNING = Verdict(Health.UNKNOWN, "NotRunning", "The job is not running.")
_PLACE_UNKNOWN = Verdict(
    Health.DEGRADED,
    "PlaceUnknown",
    "Steps are slow, and no rank or link that is measured accounts for it.",
)
_SHORT_OF_CPU, _NODES_NAMED = "ShortOfCpu", 4


def judge(
    status: TrainingJobStatus,
    diagnosis: Diagnosis,
    remediations: Sequence[Remediation],
    telemetry: Telemetry,
    now: datetime,
) -> Verdict:
    # Paths are probed by the agents, so what is found of them needs no telemetry from the job.
    findings = [finding for finding in status.findings if finding.path or diagnosis.pace]
    if not diagnosis.heard and not findings:
        if telemetry.heartbeats.are_unmatched:
            return _UNMATCHED
        is_reconnecting = _is_reconnecting(status, telemetry.ever_heard, now)
        return _RECONNECTING if is_reconnecting else _NO_TELEMETRY
    hang = next((f for f in diagnosis.findings if f.kind is FindingKind.HANG), None)
    if hang and diagnosis.heard:
        return Verdict(Health.DEGRADED, hang.reason, hang.message)
    if not diagnosis.pace and not findings:
        return Verdict(Health.UNKNOWN, "Learning", "Too few steps have been measured so far.")

    if left := unanswered(findings, remediations):
        worst = max(left, key=lambda f: (bool(f.path), f.cost_ms or 0))
        return Verdict(Health.DEGRADED, worst.reason, worst.message)
    if answered := [f for f in findings if any(r.answers(f) for r in remediations)]:
        places = " and ".join(finding.place for finding in answered)
        return Verdict(
            Health.MITIGATED, "Mitigated", f"A verified remedy answers the fault on {places}."
        )

    already = any(c.reason in (_PLACE_UNKNOWN.reason, _SHORT_OF_CPU) for c in status.conditions)
    if (pace := diagnosis.pace) and (pace.slow_at_times if already else pace.slow_throughout):
        said = next((c for c in status.conditions if c.reason == _SHORT_OF_CPU), None)
        if not (nodes := diagnosis.short_of_cpu) and not said:
            return _PLACE_UNKNOWN
        where = ", ".join(nodes[:_NODES_NAMED]) + " and others" * (len(nodes) > _NODES_NAMED)
        message = f"Steps are slow, since ranks wait for a CPU on {where}. Is something else busy?"
        return Verdict(Health.DEGRADED, _SHORT_OF_CPU, said.message if said else message)
    if findings:
        flaps = f"{findings[0].place} flaps, and has failed {findings[0].episodes} times"
        return Verdict(Health.HEALTHY, "Flapping", f"Steps take their healthy time, but {flaps}.")
    traits = (
        "; ".join(trait.description for trait in status.baseline.traits) if status.baseline else ""
    )
    own = f" No host is at fault for this: {traits}." if traits else ""
    return Verdict(Health.HEALTHY, "OnPace", f"Steps take their healthy time.{own}")


def _is_reconnecting(status: TrainingJobStatus, ever_heard: bool, now: datetime) -> bool:
    if (said := status.condition("Healthy")) and said.reason == _RECONNECTING.reason:
        return now - said.last_transition_time < _AGENTS_RECONNECT_IN
    return status.health is not Health.UNKNOWN and not ever_heard


def with_verdict(status: TrainingJobStatus, verdict: Verdict, now: datetime) -> TrainingJobStatus:
    healthy = None if verdict.health is Health.UNKNOWN else verdict.health is Health.HEALTHY
    status = status.with_condition("Healthy", healthy, verdict.reason, verdict.message, now)
    return status.replace(health=verdict.health)


def unanswered(
    findings: Sequence[Finding], remediations: Sequence[Remediation]
) -> tuple[Finding, ...]:
    active = (finding for finding in findings if not finding.quiet_since)
    return tuple(f for f in active if not any(r.answers(f) for r in remediations))


def rebalanced(
    findings: Sequence[Finding], remediations: Sequence[Remediation]
) -> list[tuple[Finding, Result]]:
    return [
        (finding, remediation.status.result)
        for remediation in remediations
        if remediation.spec.proposal.batch and remediation.status and remediation.status.result
        for finding in filter(remediation.answers, findings)
    ]
