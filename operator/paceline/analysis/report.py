"""Runs the engine over each attempt in the logs, and collects what there is to say."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from paceline.analysis.dumped_hangs import explain
from paceline.analysis.flight_recorder import RANK_PREFIX, FlightDump
from paceline.analysis.views import Views, make_views
from paceline.api.diagnosis import FindingKind, Loss
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.collective.faults import Fault
from paceline.detect.collective.search import LEAST_STEPS, Verdict
from paceline.detect.collective.snapshot import snapshot_faults
from paceline.engine.logs import compare_ranks
from paceline.telemetry.nccl.attempts import split_attempts
from paceline.telemetry.nccl.operations import LogFormat, Operations, count
from paceline.telemetry.timeline import Timeline

_LAST_DATE_US = 2**57
_ENDS_EARLY, _MOSTLY_LOGGED = 0.9, 0.7


@dataclass(frozen=True, kw_only=True)
class OfflineFinding:
    """Its fields are the keys of `analyze --json`."""

    kind: FindingKind
    hosts: tuple[str, ...]
    pids: tuple[int, ...]
    ranks: tuple[int, ...] = ()
    likely: bool
    loss: Loss | None
    cost_ms: float
    evidence: str
    attempt: int
    first_step: int | None = None
    last_step: int | None = None
    started_at: str | None = None
    ended: bool = False

    @property
    def place(self) -> str:
        if self.ranks and not self.hosts:
            return f"rank{'s' * (len(self.ranks) > 1)} {', '.join(map(str, self.ranks))}"
        if not self.hosts:
            return "place unknown"
        link = self.kind is FindingKind.NETWORK and len(self.hosts) == 2
        where = f"the link {' → '.join(self.hosts)}" if link else ", ".join(self.hosts)
        return f"likely {where}" if self.likely else where

    @property
    def when(self) -> str:
        if self.kind is FindingKind.HANG:
            return "when the dumps were written"
        if self.first_step is None:
            return "when the metrics were written"
        return f"steps {self.first_step} to {self.last_step if self.ended else 'the end'}"


@dataclass(frozen=True)
class Attempt:
    number: int
    timeline: Timeline
    verdict: Verdict


@dataclass
class Report:
    records: int
    hosts: int
    views: Views
    findings: list[OfflineFinding]
    attempts: list[Attempt]
    notices: list[str]

    @property
    def all_clear(self) -> str:
        """What having no finding means."""
        if self.attempts:
            return "No finding: no rank was late, and no transfer slow, for long enough to matter."
        return "No finding, but too little was logged to call the job healthy."

    def to_json(self) -> dict[str, Any]:
        return {
            "findings": list(map(asdict, self.findings)),
            "records": self.records,
            "steps_judged": sum(len(attempt.timeline.steps) for attempt in self.attempts),
            "notices": self.notices,
            "views": asdict(self.views),
        }


def analyze(
    operations: Operations,
    policy: StragglerPolicySpec,
    dumps: Iterable[Mapping[int, FlightDump]] = (),
) -> Report:
    with ThreadPoolExecutor(1) as background:  # numpy lets go of the interpreter
        views = background.submit(make_views, operations)
        findings, attempts, notices = _diagnose(operations, policy)
    for each in dumps:
        if hang := explain(each):
            findings.append(_hang(*hang, attempt=max(1, len(attempts))))
        else:
            notices.append(f"the flight recorder's dumps of {len(each)} ranks show no hang")
    hosts = len({stream.host for stream in operations})
    return Report(count(operations), hosts, views.result(), findings, attempts, notices)


def _diagnose(
    operations: Operations, policy: StragglerPolicySpec
) -> tuple[list[OfflineFinding], list[Attempt], list[str]]:
    findings: list[OfflineFinding] = []
    judged: list[Attempt] = []
    notices: list[str] = []
    unjudged = 0
    attempts = sorted(
        split_attempts(operations), key=lambda a: min(r.logged_us[0] for r in a.values())
    )
    for attempt in attempts:
        number = len(judged) + 1
        if next(iter(attempt)).source is not LogFormat.LOG:
            findings += (_finding(f, number, None) for f in snapshot_faults(attempt))
            notices.append(
                "Prometheus text holds one moment: it can show a late rank, but no slow link"
            )
        elif compared := compare_ranks(attempt, policy):
            timeline, verdict = compared.timeline, compared.verdict
            judged.append(Attempt(number, timeline, verdict))
            findings += (_finding(fault, number, timeline) for fault in verdict.faults)
            notices += _gaps(attempt, timeline)
            notices += (
                f"{t.description}; no host is at fault for that" for t in sorted(verdict.traits)
            )
        else:
            unjudged += count(attempt)
    if unjudged:
        notices.append(
            f"{unjudged:,} records are in the views but were not judged: they do not span "
            f"{LEAST_STEPS} steps of an operation among several ranks"
        )
    return findings, judged, list(dict.fromkeys(notices))


def _gaps(attempt: Operations, timeline: Timeline) -> Iterator[str]:
    """What the logs lack that could change a verdict."""
    logged: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
    latest: defaultdict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for stream, rows in attempt.items():
        if not stream.is_p2p:
            logged[stream.communicator, stream.ranks].add(stream.rank)
            latest[stream.communicator, stream.operation][stream.host] = int(rows.sequence[-1])
    if most := max((ranks - len(seen) for (_, ranks), seen in logged.items()), default=0):
        yield f"logs are missing for {most} or more ranks, so a culprit may go unnamed"
    short = {
        host
        for by_host in latest.values()
        for host, last in by_host.items()
        if last < _ENDS_EARLY * max(by_host.values()) - 2
    }
    sparse = timeline.logged.mean() < _MOSTLY_LOGGED
    if short and not sparse:
        yield f"the logs of {', '.join(sorted(short)[:5])} end early, so a culprit may go unnamed"
    if sparse:
        yield "the plugin kept only some operations, as versions before 2.30 or a full ring do"
    if not timeline.tells_time:
        yield "the logs tell too little time, so a step is taken as twice its time in operations"


def _hang(ranks: tuple[int, ...], evidence: str, attempt: int) -> OfflineFinding:
    return OfflineFinding(
        kind=FindingKind.HANG,
        hosts=(),
        pids=(),
        ranks=ranks,
        likely=False,
        loss=None,
        cost_ms=0,
        evidence=evidence,
        attempt=attempt,
    )


def _finding(fault: Fault, attempt: int, timeline: Timeline | None) -> OfflineFinding:
    when: dict[str, Any] = {}
    if timeline and (span := fault.span):
        began_us = timeline.ended_us[span.start] - 1000 * np.nan_to_num(
            timeline.step_ms[span.start]
        )
        dated = timeline.tells_time and 0 < began_us < _LAST_DATE_US
        started = datetime.fromtimestamp(began_us / 1e6, UTC) if dated else None
        when = {
            "first_step": int(timeline.steps[span.start]),
            "last_step": int(timeline.steps[span.stop - 1]),
            "started_at": started and started.isoformat(timespec="milliseconds"),
            "ended": fault.ended,
        }
    return OfflineFinding(
        kind=fault.kind,
        hosts=fault.hosts,
        pids=tuple(process.pid for process in fault.processes),
        ranks=tuple(p.pid for p in fault.processes if p.host == f"{RANK_PREFIX}{p.pid}"),
        likely=fault.likely,
        loss=fault.loss,
        cost_ms=round(fault.cost_ms, 1),
        evidence=fault.evidence,
        attempt=attempt,
        **when,
    )
