"""A job's health in one word, with the reason."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.api.base import Condition
from paceline.api.diagnosis import Finding, FindingKind, Health
from paceline.api.remediation import Remediation, RemediationPhase
from paceline.detect.diagnosis import Diagnosis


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
NOT_RUNNING = Verdict(Health.UNKNOWN, "NotRunning", "The job is not running.")
_PLACE_UNKNOWN = Verdict(
    Health.DEGRADED,
    "PlaceUnknown",
    "Steps are slow, and no measured link or stage accounts for it.",
)


def judge(
    diagnosis: Diagnosis, remediations: Sequence[Remediation], before: Sequence[Condition]
) -> Verdict:
    # Paths are probed by the agents, so what is found of them needs no telemetry from the job.
    findings = [finding for finding in diagnosis.findings if finding.path or diagnosis.judged]
    if not diagnosis.heard and not findings:
        return _NO_TELEMETRY
    hang = next((f for f in diagnosis.findings if f.kind is FindingKind.HANG), None)
    if hang and diagnosis.heard:
        return Verdict(Health.DEGRADED, finding_reason(hang), describe(hang))
    if not diagnosis.judged and not findings:
        return Verdict(Health.UNKNOWN, "Learning", "Too few steps have been measured so far.")

    if left := unanswered(findings, remediations):
        worst = max(left, key=lambda f: (bool(f.path), f.cost_ms or 0))
        return Verdict(Health.DEGRADED, finding_reason(worst), describe(worst))
    if findings:
        places = " and ".join(finding.place for finding in findings)
        return Verdict(
            Health.MITIGATED, "Mitigated", f"A verified remedy answers the fault on {places}."
        )

    already = any(condition.reason == _PLACE_UNKNOWN.reason for condition in before)
    if diagnosis.slow_at_times if already else diagnosis.slow_throughout:
        return _PLACE_UNKNOWN
    return Verdict(Health.HEALTHY, "OnPace", "Steps take their healthy time.")


def unanswered(
    findings: Sequence[Finding], remediations: Sequence[Remediation]
) -> tuple[Finding, ...]:
    active = [r.spec.proposal for r in remediations if r.phase is RemediationPhase.ACTIVE]
    return tuple(f for f in findings if not any(proposal.answers(f) for proposal in active))


def finding_reason(finding: Finding) -> str:
    if finding.path:
        return "BadPath"
    reasons = {FindingKind.NETWORK: "SlowLink", FindingKind.COMPUTE: "SlowCompute"}
    return reasons.get(finding.kind, finding.kind.value)


def describe(finding: Finding) -> str:
    if finding.kind is FindingKind.HANG:
        return f"The job hangs on {finding.place}: {finding.evidence}."
    if finding.path:
        return f"Trouble on {finding.place} ({finding.trouble}): {finding.evidence}."
    return (
        f"{finding.kind} fault on {finding.place}: {finding.evidence}. "
        f"It costs about {finding.cost_ms} ms a step."
    )
