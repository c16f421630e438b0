"""Draws `paceline explain`."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from paceline.analysis.terminal import plain
from paceline.api.account import HELD, SKIPPED, Answer
from paceline.api.diagnosis import Finding, FindingKind
from paceline.api.remediation import Remediation, RemediationPhase
from paceline.api.units import in_words
from paceline.client.status import Rows, fields, headline, health, state, warnings
from paceline.client.view import JobView, Survey

_STYLES = {SKIPPED: "dim", HELD: "yellow", RemediationPhase.ACTIVE: "green"}


def explanation(survey: Survey) -> RenderableType:
    (view,) = survey.views
    events = sorted(_events(view), key=lambda event: event[0])
    timeline = fields((_clock(time, view), line) for time, line in events)
    parts: list[RenderableType] = [*warnings(survey), headline(view), fields(_diagnosis(view))]
    parts += [Text("\nTimeline, in UTC", "bold"), timeline] if events else []
    if proposals := [r for r in view.remediations if r.phase is RemediationPhase.PROPOSED]:
        parts += ["", fields(row for proposed in proposals for row in _proposal(proposed, view))]
    return Group(*parts)


def explanation_json(view: JobView) -> dict[str, Any]:
    remediations = [
        {
            "name": r.metadata.name,
            **r.to_manifest()["spec"],
            "status": r.to_manifest().get("status"),
        }
        for r in view.remediations
    ]
    return view.to_json() | {"remediations": remediations}


def _diagnosis(view: JobView) -> Rows:
    status = view.job.status
    (_, verdict), *notices = state(view)
    yield "Health", health(view.job) if status.findings else verdict
    yield from notices
    for finding in status.findings:
        cost = f" It costs about {finding.cost_ms:,} ms a step." if _slows(finding) else ""
        yield "Cause", plain(f"{_fault(finding)}, since {_clock(finding.began, view)}.{cost}")
        yield "Evidence", plain(f"{finding.evidence}.")
    for reading in status.evidence:
        said = {Answer.EMPTY: "no series", Answer.UNKNOWN: f"unknown, since {reading.detail}"}
        yield "", plain(f"{reading.name}: {said.get(reading.answer, reading.detail)}")
    if waiting := view.waiting_ranks:
        others = f"The other {waiting:,} ranks are" if waiting > 1 else "The other rank is"
        yield "Waiting", Text(f"{others} not at fault, and slow only from waiting.")
    elif status.findings and waiting is None:
        yield "Waiting", Text("No rank can be cleared, since no rank is surely the cause.")


def _events(view: JobView) -> Iterator[tuple[datetime, Text]]:
    status = view.job.status
    answered = (finding for r in view.remediations for finding in r.spec.proposal.findings)
    known = {f.identity: f for f in (*answered, *status.past_findings, *status.findings)}
    for finding in known.values():
        after = f" after {finding.found_after_ms / 1000:.1f} s" if finding.found_after_ms else ""
        yield finding.since, plain(f"Found{after}: {_fault(finding)}.", "red")
        if finding.until:
            yield finding.until, plain(f"Ended: {_fault(finding)}.", "green")
    for made in status.decisions:
        number = f" r{made.remediation.rpartition('-r')[2]}" if made.remediation else ""
        what = f"{made.remedy or 'All remedies'}{number} {made.action.lower()}"
        line = f"{what}{':' if made.action == SKIPPED else '.'} {made.why}."
        if made.why.startswith(made.action):  # as in "Held, since ..."
            line = what + made.message.removeprefix(made.action)
        yield made.time, plain(line, _STYLES.get(made.action, ""))


def _proposal(proposed: Remediation, view: JobView) -> Rows:
    proposal, status = proposed.spec.proposal, proposed.status
    yield "Proposed", plain(f"{proposed.metadata.name}: {proposal.summary}.")
    before, after = proposal.degraded_step_ms, proposal.predicted_step_ms
    if before and after and after < before:
        payback = ""
        if plan := proposal.evacuation:
            cost = timedelta(seconds=plan.cost_seconds)
            paid_in = in_words(cost / (1 - after / before))
            payback = f" The restart costs about {in_words(cost)}, and pays back in {paid_in}."
        yield "", Text(f"A step should go from {before:,} ms to {after:,} ms.{payback}")
    if status and status.reason == "AwaitingApproval":
        command = f"paceline approve {proposed.metadata.name} -n {view.job.metadata.namespace}"
        yield "", plain(f"To let it go ahead: {command}", "yellow")
    elif status:
        yield "", plain(status.message, "yellow")


def _slows(finding: Finding) -> bool:
    return bool(finding.cost_ms) and finding.kind is not FindingKind.HANG


def _fault(finding: Finding) -> str:
    return f"{finding.kind}{' fault' * (finding.kind is not FindingKind.HANG)} on {finding.place}"


def _clock(time: datetime, view: JobView) -> str:
    return f"{time:%H:%M:%S}" if time.date() == view.now.date() else f"{time:%b %d %H:%M:%S}"
