"""Reads from a recording what happened when: steps, each rank's own time, findings and remedies."""

import contextlib
import gzip
import io
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime

from paceline.api.account import SKIPPED, Decision
from paceline.api.diagnosis import Finding
from paceline.recording import entries, format_v1
from paceline.recording.inputs import from_state
from paceline.telemetry.nccl.operations import Process
from paceline.telemetry.sum_log import SumLog

_GAP_S = 20

Row = tuple[int, str]
"""A rank, or a pid where only Inspector has logged; and its node."""
Sample = tuple[datetime, float]


@dataclass
class Stretch:
    text: str
    began: datetime
    until: datetime | None = None


@dataclass
class History:
    first: datetime | None = None
    last: datetime | None = None
    steps_ms: list[Sample] = field(default_factory=list)
    own_ms: dict[Row, list[Sample]] = field(default_factory=dict)
    by_rank: bool = True
    findings: dict[object, tuple[Finding, list[Stretch]]] = field(default_factory=dict)
    """By identity, with each episode."""
    remedies: dict[str, list[Stretch]] = field(default_factory=dict)
    """By Remediation, with each phase."""
    decisions: list[Decision] = field(default_factory=list)
    gaps: list[tuple[datetime, datetime]] = field(default_factory=list)
    """When no operator was recording."""


def read_history(recording: bytes) -> History:
    """As far as it is whole. An operator that is killed may leave a torn end."""
    history = History()
    # The most direct source that the job has is used: heartbeats, a pipeline's steps, or Inspector.
    sources = [(list[Sample](), defaultdict[Row, list[Sample]](list)) for _ in range(3)]
    hosts: dict[int, format_v1.Host] = {}
    known: list[Finding] = []
    for entry in _entries(recording):
        match entry:
            case format_v1.Reported():
                _add_heartbeats(entry, *sources[0])
                _add_sums(entry, *sources[2])
            case format_v1.Stepped(heard=heard):
                hosts = heard.hosts or hosts
                _add_step(heard, hosts, *sources[1])
            case format_v1.Memory(steps=[first, *_]):
                hosts = first.hosts or hosts
            case format_v1.State():
                known = list(from_state(entry)[0].status.findings)
            case format_v1.Turn(at=at):
                if history.last and (at - history.last).total_seconds() > _GAP_S:
                    history.gaps.append((history.last, at))
                history.first, history.last = history.first or at, at
                _follow_findings(history, known, at)
            case format_v1.Outcome() if history.last:
                known = list(map(Finding.model_validate, entry.findings))
                _follow_findings(history, known, history.last)
                _follow_remedies(history, list(map(Decision.model_validate, entry.decisions)))
    history.steps_ms = next((steps for steps, _ in sources if steps), [])
    history.own_ms = dict(next((own for _, own in sources if own), {}))
    history.by_rank = any(own for _, own in sources[:2])
    return history


def _entries(recording: bytes) -> Iterator[format_v1.Entry]:
    with contextlib.suppress(entries.RecordingError):
        yield from entries.read(gzip.GzipFile(fileobj=io.BytesIO(recording)))


def _add_heartbeats(
    entry: format_v1.Reported, steps: list[Sample], own: dict[Row, list[Sample]]
) -> None:
    for heartbeat in entry.report.pulses:
        if heartbeat.step_ms:
            steps += [(entry.at, heartbeat.step_ms)] * (heartbeat.rank == 0)
            waited_ms = sum(wait.total_ms for wait in heartbeat.waits or ()) or heartbeat.sync_ms
            if waited_ms is not None:
                sample = entry.at, max(0.0, heartbeat.step_ms - waited_ms)
                own[heartbeat.rank, entry.host.node].append(sample)


def _add_step(
    heard: format_v1.HeardStep,
    hosts: dict[int, format_v1.Host],
    steps: list[Sample],
    own: dict[Row, list[Sample]],
) -> None:
    step = heard.step
    steps.append((heard.at, step.duration_ms))
    for replica in step.pipeline.replicas if step.pipeline else ():
        for rank, wait_ms in zip(replica.ranks, replica.wait_ms, strict=True):
            row = rank, hosts[rank].node if rank in hosts else ""
            own[row].append((heard.at, max(0.0, step.duration_ms - wait_ms)))


def _add_sums(entry: format_v1.Reported, steps: list[Sample], own: dict[Row, list[Sample]]) -> None:
    for part in entry.report.sums if not entry.report.pulses else ():
        try:
            sums = SumLog().with_report(Process(part.host, part.pid), part).sums()
        except (ValueError, IndexError):
            continue
        if (timed := sums.steps.duration_us[sums.steps.duration_us > 0]).size:
            step_ms = float(timed.mean()) / 1000
            waited_us = sum(int(stream.total_us.sum()) for stream in sums.streams.values())
            steps.append((entry.at, step_ms))
            own_ms = max(0.0, step_ms - waited_us / 1000 / len(sums.steps.number))
            own[part.pid, entry.host.node].append((entry.at, own_ms))


def _follow_findings(history: History, findings: list[Finding], now: datetime) -> None:
    active = {finding.identity: finding for finding in findings if not finding.quiet_since}
    for identity, (_, episodes) in history.findings.items():
        if identity not in active and not episodes[-1].until:
            episodes[-1].until = now
    for identity, finding in active.items():
        _, episodes = history.findings.get(identity, (finding, []))
        if not episodes or episodes[-1].until:
            episodes.append(Stretch(finding.kind, now if episodes else finding.began))
        history.findings[identity] = finding, episodes


def _follow_remedies(history: History, decisions: list[Decision]) -> None:
    history.decisions += (made for made in decisions if made.reason != "Unavailable")
    for made in decisions:
        if made.remediation and made.action != SKIPPED:
            phases = history.remedies.setdefault(f"{made.remedy} ({made.remediation})", [])
            if phases and not phases[-1].until:
                phases[-1].until = made.time
            phases.append(Stretch(made.action, made.time))
