"""Draws `paceline status`."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from paceline.analysis.terminal import plain, sparkline
from paceline.api.account import Signal
from paceline.api.diagnosis import Health
from paceline.api.job import RemedyAvailability, TrainingJob
from paceline.api.remediation import RemediationPhase
from paceline.client.actions import fleet_holds
from paceline.client.view import JobView, Survey

Rows = Iterable[tuple[str, RenderableType]]

_COLOURS = {Health.HEALTHY: "green", Health.MITIGATED: "yellow", Health.DEGRADED: "red"}
_STEPS_IN_LIST, _STEPS_IN_DETAIL = 12, 40


def job_list(survey: Survey, namespace: str) -> RenderableType:
    if not survey.views:
        where = f"in the namespace {namespace}. Try -A." if namespace else "in any namespace."
        return Group(*warnings(survey), plain(f"No TrainingJob {where}"))
    heading = "NAME", "HEALTH", "STEP", "RECENT", "REMEDY", "LOST*", "WON*"
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for name in heading:
        table.add_column(name, overflow="fold", no_wrap=name != "NAME")
    for view in survey.views:
        job, status = view.job, view.job.status
        name = job.metadata.name if namespace else f"{job.metadata.namespace}/{job.metadata.name}"
        table.add_row(
            plain(name + " (paused)" * job.paused),
            health(job) if status.phase == "Running" else status.phase,
            " ".join(filter(None, (status.step_time, status.slowdown and f"+{status.slowdown}"))),
            sparkline((view.steps_ms or ())[-_STEPS_IN_LIST:], view.healthy_ms),
            status.remedy or "",
            *map(_hours, view.gpu_hours),
        )
    return Group(*warnings(survey), table, Text("* GPU-hours lost and won back. Estimates.", "dim"))


def job_status(survey: Survey) -> RenderableType:
    (view,) = survey.views
    return Group(*warnings(survey), headline(view), fields(_details(view)))


def headline(view: JobView) -> Text:
    job, status = view.job, view.job.status
    ready = f", {status.ready} pods ready" if status.ready else ""
    facts = f"  {status.phase}{ready}, attempt {status.attempt}, policy {job.policy}"
    return plain(f"{job.metadata.namespace}/{job.metadata.name}", "bold") + plain(facts, "not bold")


def health(job: TrainingJob) -> Text:
    return Text(job.status.health, _COLOURS.get(job.status.health, "dim"))


def warnings(survey: Survey) -> list[Text]:
    return [plain(line, "yellow") for line in (fleet_holds(survey.brakes) if survey.brakes else ())]


def fields(rows: Rows) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def state(view: JobView) -> Iterator[tuple[str, RenderableType]]:
    """Its health, and whatever else in its conditions needs attention."""
    job = view.job
    conditions = {condition.type: condition for condition in job.status.conditions}
    verdict = conditions.pop("Healthy", None)
    yield "Health", Text.assemble(health(job), plain(f". {verdict.message}" if verdict else ""))
    for condition in conditions.values():
        if condition.status == ("True" if condition.type == "Failed" else "False") and not (
            condition.type == "Running" and job.status.phase.ended
        ):
            yield "Notice", plain(condition.message, "yellow")
    if job.paused:
        yield "Paused", Text(f"Nothing new starts. To end that: paceline resume {address(job)}")


def address(job: TrainingJob) -> str:
    return f"{job.metadata.name} -n {job.metadata.namespace}"


def _details(view: JobView) -> Rows:
    status = view.job.status
    yield from state(view)
    if status.step_time:
        healthy = f", {status.slowdown} over its healthy time" if status.slowdown else ""
        yield "Step", Text(f"{status.step_time}{healthy}")
    if steps := (view.steps_ms or ())[-_STEPS_IN_DETAIL:]:
        bars = sparkline(steps, view.healthy_ms)
        yield "Recent", Text(f"{bars}  {min(steps):,.0f} to {max(steps):,.0f} ms")
    elif view.steps_ms is None:
        yield "Recent", Text("The operator cannot be asked. `paceline doctor` says why.", "dim")
    if not status.phase.ended:
        yield "Signals", _signals(status.signals)
    if status.remedies:
        yield "Remedies", fields((each.name, _availability(each, view)) for each in status.remedies)
    lost, won = map(_hours, view.gpu_hours)
    yield "GPU-hours", Text(f"{lost} lost, {won} won back (estimates, at one GPU a rank)")


def _signals(present: Sequence[Signal]) -> Text:
    absent = ", ".join(signal for signal in Signal if signal not in present)
    return Text.assemble(", ".join(present) or "none", (f"  (no {absent})" * bool(absent), "dim"))


def _availability(availability: RemedyAvailability, view: JobView) -> Text:
    if not availability.available:
        return plain(f"unavailable: {availability.reason}", "dim")
    open_ones = (r for r in view.remediations if r.spec.remedy is availability.name)
    if (open_one := next((r for r in open_ones if not r.phase.ended), None)) and open_one.status:
        style = "yellow" if open_one.phase is RemediationPhase.PROPOSED else "green"
        return plain(f"{open_one.metadata.name} {open_one.phase}. {open_one.status.message}", style)
    mode = f" ({view.policy.remedies.mode(availability.name)})" if view.policy else ""
    return plain(
        f"available{mode}" + f", not tried: {availability.reason}" * bool(availability.reason)
    )


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.2f}"
