"""What `status`, `explain` and `report` lead with: problem, cost, action and next step."""

from collections.abc import Iterator
from datetime import datetime

from paceline.api.diagnosis import Finding, FindingKind, Health
from paceline.api.job import JobPhase
from paceline.api.remediation import RemediationPhase
from paceline.client.view import JobView

Row = tuple[str, str]


def story(view: JobView) -> Iterator[Row]:
    status = view.job.status
    yield "Health", _health(view)
    for finding in status.findings:
        yield "Problem", _problem(finding, view.now)
    if cost := _cost(view):
        yield "Cost", cost
    yield from (("Action", action) for action in _actions(view))
    if status.next_step:
        yield "Next", status.next_step


def fault(finding: Finding) -> str:
    return f"{finding.kind}{' fault' * (finding.kind is not FindingKind.HANG)} on {finding.place}"


def clock(time: datetime, now: datetime) -> str:
    return f"{time:%H:%M:%S}" if time.date() == now.date() else f"{time:%b %d %H:%M:%S}"


def hours(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 else f"{count:.2f}"


def _health(view: JobView) -> str:
    status = view.job.status
    if status.phase is not JobPhase.RUNNING:
        said = status.condition(status.phase) or status.condition("Running")
        return f"{status.phase}. {said.message if said else ''}".strip()
    verdict = status.condition("Healthy")
    repeats_a_problem = status.findings and status.health is Health.DEGRADED
    return status.health + ("" if repeats_a_problem or not verdict else f". {verdict.message}")


def _problem(finding: Finding, now: datetime) -> str:
    text = f"{fault(finding)}, since {clock(finding.began, now)} UTC."
    if finding.episodes:
        state = (
            f"quiet since {clock(finding.quiet_since, now)}" if finding.quiet_since else "bad now"
        )
        text += f" It flaps: it has failed {finding.episodes} times, and is {state}."
    return text


def _cost(view: JobView) -> str:
    status, (lost, won) = view.job.status, view.gpu_hours
    parts = []
    if status.step_time and status.baseline and status.health is not Health.HEALTHY:
        parts.append(f"A step takes {status.step_time}, {status.slowdown} over its healthy time.")
    if lost >= 0.005 or parts:
        back = f", and {hours(won)} won back" * (won >= 0.005)
        parts.append(f"About {hours(lost)} GPU-hours are lost so far{back}.")
    return " ".join(parts)


def _actions(view: JobView) -> Iterator[str]:
    status = view.job.status
    open_ones = [r for r in view.remediations if not r.phase.ended and r.status]
    for each in open_ones:
        assert each.status, "the operator has seen it"
        if each.phase is RemediationPhase.PROPOSED:
            yield f"{each.metadata.name} would {each.spec.proposal.summary}. {each.status.message}"
        else:
            remedy = f"{each.spec.remedy} ({each.metadata.name})"
            yield f"{remedy} is {each.phase}. {each.status.message}"
    if status.health is Health.DEGRADED:
        # One that is in force for an earlier fault does nothing about this one.
        busy = {
            each.spec.remedy
            for each in open_ones
            if each.phase is not RemediationPhase.ACTIVE
            or any(map(each.spec.proposal.answers, status.findings))
        }
        declined = [r for r in status.remedies if r.available and r.reason and r.name not in busy]
        yield from (f"{each.name} is not tried: {each.reason}." for each in declined)
        if not (open_ones or declined):
            yield "None, so far."
