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
from paceline.client.status import Rows, fields, headline, lead, warnings
from paceline.client.story import clock, fault
from paceline.client.view import JobView, Survey

_STYLES = {SKIPPED: "dim", HELD: "yellow", RemediationPhase.ACTIVE: "green"}


def explanation(survey: Survey, all_remedies: bool = False) -> RenderableType:
    (view,) = survey.views
    events = sorted(_events(view, all_remedies), key=lambda event: event[0])
    parts: list[RenderableType] = [*warnings(survey), headline(view), fields(lead(view))]
    proposals = (r for r in view.remediations if r.phase is RemediationPhase.PROPOSED)
    if details := [*_evidence(view), *(row for each in proposals for row in _forecast(each))]:
        parts += ["", fields(details)]
    if events:
        timeline = fields((clock(time, view.now), line) for time, line in events)
        parts += [Text("\nTimeline, in UTC", "bold"), timeline]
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


def _evidence(view: JobView) -> Rows:
    status = view.job.status
    for finding in status.findings:
        cost = (
            f" Unaided, that costs about {finding.cost_ms:,} ms a step." if _slows(finding) else ""
        )
        yield "Cause", plain(f"{fault(finding)}.{cost}")
        yield "Evidence", plain(f"{finding.evidence}.")
        if finding.gpu:
            yield "", plain(f"{finding.gpu.description}.")
    for reading in status.evidence:
        said = {Answer.EMPTY: "no series", Answer.UNKNOWN: f"unknown, since {reading.detail}"}
        yield "", plain(f"{reading.name}: {said.get(reading.answer, reading.detail)}")
    if waiting := view.waiting_ranks:
        others = f"The other {waiting:,} ranks are" if waiting > 1 else "The other rank is"
        yield "Waiting", Text(f"{others} not at fault, and slow only from waiting.")
    elif status.findings and waiting is None:
        yield "Waiting", Text("No rank can be cleared, since no rank is surely the cause.")


def _events(view: JobView, all_remedies: bool) -> Iterator[tuple[datetime, Text]]:
    status = view.job.status
    answered = (finding for r in view.remediations for finding in r.spec.proposal.findings)
    known = {f.identity: f for f in (*answered, *status.past_findings, *status.findings)}
    for finding in known.values():
        after = f" after {finding.found_after_ms / 1000:.1f} s" if finding.found_after_ms else ""
        yield finding.since, plain(f"Found{after}: {fault(finding)}.", "red")
        if finding.until:
            yield finding.until, plain(f"Ended: {fault(finding)}.", "green")
    for made in status.decisions:
        if made.reason == "Unavailable" and not all_remedies:
            continue
        number = f" r{made.remediation.rpartition('-r')[2]}" if made.remediation else ""
        what = f"{made.remedy or 'All remedies'}{number} {made.action.lower()}"
        line = f"{what}{':' if made.action == SKIPPED else '.'} {made.why}."
        if made.why.startswith(made.action):  # as in "Held, since ..."
            line = what + made.message.removeprefix(made.action)
        yield made.time, plain(line, _STYLES.get(made.action, ""))


def _forecast(proposed: Remediation) -> Rows:
    proposal = proposed.spec.proposal
    before, after = proposal.degraded_step_ms, proposal.predicted_step_ms
    if before and after and after < before:
        payback = ""
        if plan := proposal.evacuation:
            cost = timedelta(seconds=plan.cost_seconds)
            paid_in = in_words(cost / (1 - after / before))
            payback = f" The restart costs about {in_words(cost)}, and pays back in {paid_in}."
        gain = (
            f"With {proposed.metadata.name}, a step should go from {before:,} ms to {after:,} ms."
        )
        yield "Forecast", Text(gain + payback)


def _slows(finding: Finding) -> bool:
    return bool(finding.cost_ms) and finding.kind is not FindingKind.HANG
