"""Tells what changed between two states of a job, in plain words."""

from collections.abc import Iterator

from paceline.api.base import Event
from paceline.api.diagnosis import FindingKind, Health
from paceline.api.job import TrainingJobStatus
from paceline.api.policy import RemedyName
from paceline.api.remediation import Remediation, RemediationPhase
from paceline.engine.decisions import newly_passed_over

# The condition states that get an event of their own, and whether it is a warning.
_ANNOUNCED = {
    ("Running", "Started"): False,
    ("Running", "Restarting"): True,
    ("Running", "Evacuating"): False,
    ("Running", "CreateRefused"): True,
    ("Running", "StartTimedOut"): True,
    ("Running", "Requeued"): True,
    ("Running", "Suspended"): False,
    ("Running", "Resumed"): False,
    ("Failed", "DeadlineExceeded"): True,
    ("Wired", "VariablesOverridden"): True,
    ("NodesTrusted", "SuspectNode"): True,
    ("Attached", "Conflict"): True,
    ("Attached", "SelectorRefused"): True,
    ("Attached", "NoTelemetryVolume"): True,
    ("Succeeded", "Succeeded"): False,
    ("Failed", "RestartLimitReached"): True,
    ("Failed", "InvalidTemplate"): True,
    ("Healthy", "PlaceUnknown"): True,
    ("Healthy", "ShortOfCpu"): False,
    ("Healthy", "RanksUnmatched"): False,
    ("TelemetryComplete", "RecordsLost"): True,
    ("PolicyFound", "PolicyMissing"): True,
    ("PolicyFound", "PolicyForbidden"): True,
    ("InspectorOn", "OtherProfiler"): True,
    ("Instrumented", "NoCommand"): True,
    ("Instrumented", "NoLibrary"): True,
    ("Instrumented", "NoPython"): True,
    ("LibraryOn", "TurnedOff"): True,
    ("DirectiveAccepted", "DirectiveRefused"): True,
    ("LinksDelegated", "FailedOver"): True,
    ("LinksDelegated", "Unreachable"): True,
}


def job_events(old: TrainingJobStatus, new: TrainingJobStatus) -> Iterator[Event]:
    said = {(c.type, c.reason, c.message) for c in old.conditions}
    for c in new.conditions:
        if (c.type, c.reason) in _ANNOUNCED and (c.type, c.reason, c.message) not in said:
            yield Event(c.reason, c.message, _ANNOUNCED[c.type, c.reason])
    if new.attempt != old.attempt or new.phase.ended or new.is_requeued:
        return

    was_heard = old.step_time or any(c.reason == "Reconnecting" for c in old.conditions)
    if was_heard and any(c.reason == "NoTelemetry" for c in new.conditions):
        yield Event("TelemetryLost", "Telemetry has stopped, so health is Unknown.", warning=True)
    if new.baseline and new.baseline.step_ms != (old.baseline and old.baseline.step_ms):
        takes = "is estimated to take" if new.baseline.estimated else "takes"
        yield Event("BaselineLearned", f"A healthy step {takes} {new.baseline.step_ms:.0f} ms.")

    before, after = ({f.identity for f in status.findings} for status in (old, new))
    for finding in new.findings:
        if finding.identity not in before:
            reason = "Flapping" if finding.episodes and not finding.path else finding.reason
            yield Event(reason, finding.message, warning=True)
    known = before | {finding.identity for finding in old.past_findings}
    for finding in new.past_findings:
        if finding.identity not in known:  # it came and went between two passes
            yield Event(finding.reason, f"{finding.message} It has ended.", warning=True)
    # Without telemetry, a finding that goes has only expired.
    placed = {finding.kind for finding in new.findings if finding.identity not in before}
    probed_since = {finding.since for finding in new.findings if finding.extent}
    for finding in old.findings:
        if finding.kind is FindingKind.NETWORK and finding.since in probed_since:
            continue  # it lasts, though a probe may have moved it to a surer place
        ended = finding.identity not in after and (
            finding.nodes or finding.path or finding.kind not in placed
        )
        if ended and (finding.path or new.health is not Health.UNKNOWN):
            yield Event("Recovered", f"The fault on {finding.place} has ended.")
    # The last resort is passed over in nearly every incident, which is no news.
    live = [
        remedy for remedy in newly_passed_over(old, new) if remedy.name is not RemedyName.EVACUATE
    ]
    declined = [f"{each.name} is not tried: {each.reason}." for each in live if each.available]
    if live and not any(r.available for r in new.remedies if r.name is not RemedyName.EVACUATE):
        declined = ["No remedy can repair this job while it runs. `paceline status` says why."]
    if declined:
        yield Event("RemedyDeclined", " ".join(declined))


def remediation_event(remediation: Remediation) -> Event:
    status = remediation.status
    assert status, "it has moved"
    return Event(
        f"Remedy{status.phase}",
        f"{remediation.spec.remedy} ({remediation.metadata.name}): {status.message}",
        warning=status.phase in (RemediationPhase.REVERTED, RemediationPhase.FAILED),
    )
