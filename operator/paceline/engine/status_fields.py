"""Fills a job's status with what was found, what its ranks report, and what could be done."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from paceline.api.account import Signal
from paceline.api.diagnosis import Finding
from paceline.api.job import TrainingJobStatus
from paceline.api.pause import Pause
from paceline.api.policy import RemedyName
from paceline.api.remediation import Remediation
from paceline.detect.findings import Diagnosis
from paceline.policy.choice import Choice
from paceline.policy.inputs import JobInputs
from paceline.telemetry.steps import Step
from paceline.telemetry.store import Telemetry
from paceline.wire.records import Delegation, DirectiveState, Heartbeat

_DELEGATED, _COMPLETE = "LinksDelegated", "TelemetryComplete"
_LOSS_SHOWN_FOR = timedelta(minutes=10)
# The most pressing first.
_DELEGATION_MESSAGES: dict[Delegation, str] = {
    "FailedOver": "A delegated link has lost an interface, and so stays delegated",
    "Unreachable": "A link stays direct, since no interface could connect its delegates",
    "On": "Slow links use delegated transfers",
}
_RANKS_NAMED = 8


class _State(NamedTuple):
    holds: bool
    reason: str
    message: str


def with_diagnosis(
    status: TrainingJobStatus,
    diagnosis: Diagnosis,
    telemetry: Telemetry,
    inputs: JobInputs,
    now: datetime,
) -> TrainingJobStatus:
    step, placement = telemetry.window.steps[-1] if telemetry.window else None, inputs.placement
    heartbeats = [received.heartbeat for received in telemetry.heartbeats.latest]
    signals = {
        Signal.STEP_TIMES: step or heartbeats,
        Signal.INSPECTOR: telemetry.inspector.hosts,
        Signal.PIPELINE: step and step.pipeline,
        Signal.BUCKETS: step and step.is_reducible,
        Signal.SAMPLES: step and step.batch,
        Signal.PATH_PROBES: placement and placement.fabric.spec.paths,
        Signal.CHECKPOINTS: heartbeats and all(heartbeat.checkpoint for heartbeat in heartbeats),
    }
    states = {
        "LibraryOn": _library(heartbeats),
        _COMPLETE: _completeness(telemetry, status.condition(_COMPLETE) is not None, now),
        "DirectiveAccepted": step and _acceptance(step.directive),
        _DELEGATED: step and _delegation(step, ever=status.condition(_DELEGATED) is not None),
    }
    for kind, state in states.items():
        if state:
            status = status.with_condition(kind, *state, now)
    # A Fabric finds its own faults, from the agents' probes.
    findings = (
        *(_with_gpu(finding, inputs) for finding in diagnosis.findings),
        *(issue.finding for issue in (placement.issues if placement else ())),
    )
    return status.replace(
        baseline=diagnosis.baseline,
        findings=findings,
        past_findings=diagnosis.past,
        signals=tuple(signal for signal, present in signals.items() if present),
        evidence=inputs.cluster.evidence if findings else (),
    )


def with_remedies(
    status: TrainingJobStatus, remediations: Sequence[Remediation], choice: Choice
) -> TrainingJobStatus:
    by_name = {remedy.name: remedy for remedy in status.remedies} | choice.availability
    return status.replace(
        remedies=tuple(filter(None, map(by_name.get, RemedyName))),
        remedy=next((r.spec.remedy for r in reversed(remediations) if r.phase.in_force), None),
    )


def pause_in_words(inputs: JobInputs, now: datetime) -> str | None:
    if inputs.cluster.all_paused:
        return f"all jobs{(inputs.cluster.pause or Pause()).details}"
    return f"this job{own.details}" if (own := inputs.job.pause(now)) else None


def _with_gpu(finding: Finding, inputs: JobInputs) -> Finding:
    """The first reading stands, unless a later one shows a fault, since the finding is stored."""
    read = inputs.cluster.gpus.get(finding.pods[0]) if finding.is_of_one_pods_compute else None
    is_news = read and (not finding.gpu or (read.is_faulty and not finding.gpu.is_faulty))
    return finding.replace(gpu=read) if is_news else finding


def _library(heartbeats: Iterable[Heartbeat]) -> _State | None:
    if not (
        failed := min((h for h in heartbeats if h.failure), key=lambda h: h.rank, default=None)
    ):
        return None
    message = f"Paceline has turned itself off on rank {failed.rank} ({failed.failure})."
    return _State(False, "TurnedOff", f"{message} Training goes on.")


def _completeness(telemetry: Telemetry, ever: bool, now: datetime) -> _State | None:
    lost = telemetry.inspector.lost
    if nodes := sorted(node for node, at in lost.items() if now - at < _LOSS_SHOWN_FOR):
        where = ", ".join(nodes[:_RANKS_NAMED]) + " and others" * (len(nodes) > _RANKS_NAMED)
        message = f"Some of Inspector's records were lost on {where}, so a culprit may go unnamed."
        return _State(False, "RecordsLost", message)
    return _State(True, "Complete", "No record has been lost lately.") if ever else None


def _acceptance(state: DirectiveState) -> _State | None:
    if state.refusal:
        message = f"All ranks refused a directive ({state.refusal.reason}). Training goes on."
        return _State(False, "DirectiveRefused", message)
    message = f"Directive {state.generation} is in force since step {state.since_step}."
    return _State(True, "InForce", message) if state.generation else None


def _delegation(step: Step, ever: bool) -> _State | None:
    links = step.pipeline.delegation if step.pipeline else {}
    for state, message in _DELEGATION_MESSAGES.items():
        if ranks := [str(rank) for rank in sorted(links) if links[rank] == state]:
            where = f"from rank {', '.join(ranks[:_RANKS_NAMED])} to the next stage"
            return _State(state != "Unreachable", state, f"{message}: {where}.")
    return _State(False, "Off", "Every link is on the job's own transport again.") if ever else None
