"""Draws `paceline status`."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from paceline.analysis.terminal import plain, sparkline
from paceline.api.account import Signal
from paceline.api.diagnosis import FindingKind, Health
from paceline.api.job import JobPhase, TrainingJob
from paceline.client.actions import fleet_holds
from paceline.client.story import hours, story
from paceline.client.view import JobView, Survey

Rows = Iterable[tuple[str, RenderableType]]

_COLOURS = {Health.HEALTHY: "green", Health.MITIGATED: "yellow", Health.DEGRADED: "red"}
_WORST_FIRST = Health.DEGRADED, Health.MITIGATED, Health.UNKNOWN, Health.HEALTHY
_STEPS_IN_LIST, _STEPS_IN_DETAIL, _CULPRITS_IN_LIST = 12, 40, 2
# The story has these already, or they are false with nothing amiss.
_NO_NOTICES = "Healthy", "Running", "Failed"


def job_list(survey: Survey, namespace: str) -> RenderableType:
    if not survey.views:
        where = f"in the namespace {namespace}. Try -A." if namespace else "in any namespace."
        return Group(*warnings(survey), plain(f"No TrainingJob {where}"))
    heading = "NAME", "HEALTH", "STEP", "RECENT", "CULPRIT", "REMEDY", "LOST*", "WON*"
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for name in heading:
        table.add_column(name, overflow="fold", no_wrap=name not in ("NAME", "CULPRIT", "REMEDY"))
    notes = []
    for view in sorted(survey.views, key=_badness):
        job, status = view.job, view.job.status
        name = job.metadata.name if namespace else f"{job.metadata.namespace}/{job.metadata.name}"
        waiting = [f"{r.spec.remedy} awaits approval" for r in view.awaiting_approval]
        table.add_row(
            plain(name + " (paused)" * bool(pause := job.pause(view.now))),
            health(job) if status.phase is JobPhase.RUNNING else status.phase,
            " ".join(filter(None, (status.step_time, status.slowdown and f"+{status.slowdown}"))),
            sparkline((view.steps_ms or ())[-_STEPS_IN_LIST:], view.healthy_ms),
            plain(_culprits(job)),
            Text(", ".join(filter(None, (*waiting, status.remedy))), "yellow" * bool(waiting)),
            *map(hours, view.gpu_hours),
        )
        if pause and pause.details:
            notes.append(plain(f"{name} is paused{pause.details}", "yellow"))
    footer = Text("* GPU-hours lost and won back. Estimates.", "dim")
    return Group(*warnings(survey), table, *notes, footer)


def job_status(survey: Survey, all_remedies: bool = False) -> RenderableType:
    (view,) = survey.views
    details = fields(_details(view, all_remedies))
    return Group(*warnings(survey), headline(view), fields(lead(view)), "", details)


def headline(view: JobView) -> Text:
    job, status = view.job, view.job.status
    ready = f", {status.ready} pods ready" if status.ready and not status.phase.ended else ""
    facts = f"  {status.phase}{ready}, attempt {status.attempt}, policy {job.policy}"
    return plain(f"{job.metadata.namespace}/{job.metadata.name}", "bold") + plain(facts, "not bold")


def health(job: TrainingJob) -> Text:
    return Text(job.status.health, _COLOURS.get(job.status.health, "dim"))


def warnings(survey: Survey) -> list[Text]:
    holds = fleet_holds(survey.brakes) if survey.brakes else []
    return [plain(line, "yellow") for line in (*survey.troubles, *holds)]


def fields(rows: Rows) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True, min_width=8)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def lead(view: JobView) -> Iterator[tuple[str, RenderableType]]:
    """The story, and whatever else in the job's conditions needs attention."""
    job = view.job
    for label, words in story(view):
        text = plain(words, "bold yellow" * (label == "Next"))
        if label == "Health":
            text.highlight_regex(f"^{job.status.health}", _COLOURS.get(job.status.health, "dim"))
        yield label, text
    for condition in () if job.status.phase.ended else job.status.conditions:
        if (
            condition.status == "False"
            and condition.type not in _NO_NOTICES
            and condition.reason != "Off"
        ):
            yield "Notice", plain(condition.message, "yellow")
    if pause := job.pause(view.now):
        until = f"To end that: paceline resume {job.address}"
        yield "Paused", plain(f"Nothing new starts. It is paused{pause.details}. {until}")


def _badness(view: JobView) -> tuple[object, ...]:
    status = view.job.status
    hangs = any(finding.kind is FindingKind.HANG for finding in status.findings)
    losing = view.ranks * status.time_account.losing if status.time_account else 0
    return (
        status.phase is not JobPhase.RUNNING,
        not hangs,
        _WORST_FIRST.index(status.health),
        -losing,
    )


def _culprits(job: TrainingJob) -> str:
    names = [
        (finding.path or "–".join(dict.fromkeys(finding.nodes)) or "unknown")  # noqa: RUF001
        + "?" * bool(finding.likely)
        + " (flaps)" * bool(finding.episodes)
        for finding in sorted(job.status.findings, key=lambda finding: -(finding.cost_ms or 0))
    ]
    return ", ".join(names[:_CULPRITS_IN_LIST]) + ", ..." * (len(names) > _CULPRITS_IN_LIST)


def _details(view: JobView, all_remedies: bool) -> Rows:
    status = view.job.status
    if status.step_time and status.health is Health.HEALTHY:
        yield "Step", Text(status.step_time)
    if steps := (view.steps_ms or ())[-_STEPS_IN_DETAIL:]:
        bars = sparkline(steps, view.healthy_ms)
        yield "Recent", Text(f"{bars}  {min(steps):,.0f} to {max(steps):,.0f} ms")
    elif view.steps_ms is None:
        yield "Recent", Text("The operator cannot be asked. `paceline doctor` says why.", "dim")
    if not status.phase.ended:
        yield "Signals", _signals(status.signals)
    modes = {r.name: view.policy.remedies.mode(r.name) for r in status.remedies if view.policy}
    usable = [
        r.name + f" ({modes.get(r.name)})" * bool(modes) for r in status.remedies if r.available
    ]
    others = [remedy for remedy in status.remedies if not remedy.available]
    if status.remedies:
        yield "Remedies", Text(", ".join(usable) or "none")
    if all_remedies:
        yield from (("", plain(f"{r.name} is unavailable: {r.reason}.", "dim")) for r in others)
    elif others:
        names = ", ".join(remedy.name for remedy in others)
        yield "", Text(f"Not for this job: {names}. --verbose says why.", "dim")


def _signals(present: Sequence[Signal]) -> Text:
    absent = ", ".join(signal for signal in Signal if signal not in present)
    return Text.assemble(", ".join(present) or "none", (f"  (no {absent})" * bool(absent), "dim"))
