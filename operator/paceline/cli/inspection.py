"""`paceline status`, `explain`, `doctor`, `record` and `report`."""

from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from paceline.cli.cluster import AnyJob, Format, Job, Output, on_cluster
from paceline.cli.failure import fail, warn

if TYPE_CHECKING:
    from paceline.client.access import Access

_OUTCOME_STYLES = {"ok": "green", "note": "yellow", "fail": "bold red"}
_Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Also the remedies that cannot apply to this job.")
]


@on_cluster
async def status(
    access: "Access",
    job: AnyJob = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date.")] = False,
    verbose: _Verbose = False,
    output: Output = None,
) -> None:
    """Show the health of all jobs, or one job's steps, signals and remedies."""
    from paceline.client.status import job_list, job_status
    from paceline.client.view import Survey, survey
    from paceline.client.watch import keep_drawing, surveys

    def as_data(seen: Survey) -> dict[str, Any]:
        jobs, brakes = [view.to_json() for view in seen.views], seen.brakes
        return (jobs[0] if job else {"items": jobs}) | {"fleet": brakes and brakes.to_manifest()}

    def drawn(seen: Survey) -> Any:
        return job_status(seen, verbose) if job else job_list(seen, access.namespace)

    console = Console(highlight=False)
    if watch and output:
        async for seen in surveys(access, job):
            typer.echo("---\n" * (output is Format.YAML), nl=False)
            output.print(as_data(seen))
    elif watch:
        await keep_drawing(access, job, drawn, console)
    elif output:
        output.print(as_data(await survey(access, job)))
    else:
        console.print(drawn(await survey(access, job)))


@on_cluster
async def explain(
    access: "Access", job: Job, verbose: _Verbose = False, output: Output = None
) -> None:
    """Say why a job is slow, who is only waiting, and what was done and skipped."""
    from paceline.client.explain import explanation, explanation_json
    from paceline.client.view import survey

    seen = await survey(access, job)
    if output:
        output.print(explanation_json(seen.views[0]))
    else:
        Console(highlight=False).print(explanation(seen, verbose))


@on_cluster
async def doctor(access: "Access", output: Output = None) -> None:
    """Check the install, agents, RBAC, signals and Fabric. Each failure comes with its fix."""
    from paceline.analysis.terminal import plain
    from paceline.client.doctor import Doctor

    console, results = Console(highlight=False, soft_wrap=True), []
    async for subject, result in Doctor(access).examine():
        results.append({"subject": subject, **asdict(result)})
        if not output:
            mark = plain(f"{result.outcome:6}", _OUTCOME_STYLES[result.outcome])
            console.print(mark, plain(f"{subject:10}{result.message}"), sep="")
            if result.fix:
                console.print(plain(f"{'':16}{result.fix}", "bold"))
    if output:
        output.print({"checks": results})
    if any(result["outcome"] == "fail" for result in results):
        raise typer.Exit(1)


@on_cluster
async def record(
    access: "Access",
    job: Job,
    file: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write it. It is gzip.")
    ],
) -> None:
    """Save every recent input to a job's detector and policy, for `replay`. It has no secrets."""
    from paceline.analysis.incident.history import read_history
    from paceline.client.download import download_recording, save
    from paceline.client.ticket import missing_history

    found = await access.job(job)
    if not (recording := await download_recording(access, found)):
        fail(
            f"the operator holds no recording of {found.metadata.name}. The chart's "
            "`recordings` values set how much it keeps, and whether that outlasts its pod"
        )
    typer.echo(f"Wrote {await save(recording, file)}. To replay it: paceline replay {file}")
    durable = (await access.overview()).recordings_last
    for notice in missing_history(found, read_history(recording), durable, datetime.now(UTC)):
        warn(notice)


@on_cluster
async def report(
    access: "Access",
    job: Job,
    file: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default, JOB.html.")
    ] = None,
) -> None:
    """Write one page for a ticket, with the incident, its recording and its objects. No secrets."""
    from paceline.analysis.incident.page import draw_page
    from paceline.client.download import download_recording, save
    from paceline.client.ticket import ticket_of
    from paceline.client.view import survey

    (view,) = (await survey(access, job)).views
    recording = await download_recording(access, view.job)
    ticket = ticket_of(view, recording, (await access.overview()).recordings_last)
    file = file or Path(f"{view.job.metadata.name}.html")
    typer.echo(f"Wrote {await save(draw_page(ticket).encode(), file)} to {file}.")
    for notice in ticket.notices:
        warn(notice)
