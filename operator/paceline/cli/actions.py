"""`paceline approve`, `reject`, `pause`, `resume`, `revert`, `evacuate` and `relearn`."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli.cluster import AnyJob, Format, Job, Output, on_cluster
from paceline.cli.failure import fail

if TYPE_CHECKING:
    from paceline.client.access import Access
    from paceline.client.actions import Done

_Which = Annotated[str | None, typer.Argument(help="As r2, if there are several.")]
_All = Annotated[bool, typer.Option("--all", help="All jobs in the cluster.")]


@on_cluster
async def approve(
    access: "Access", job: Job, remediation: _Which = None, output: Output = None
) -> None:
    """Let a proposed remedy go ahead. Guards and brakes still hold."""
    from paceline.client import actions

    show(await actions.approve(access, job, remediation), output)


@on_cluster
async def reject(
    access: "Access", job: Job, remediation: _Which = None, output: Output = None
) -> None:
    """Turn a proposed remedy down, for as long as its cause lasts."""
    from paceline.client import actions

    show(await actions.reject(access, job, remediation), output)


@on_cluster
async def revert(
    access: "Access", job: Job, remediation: _Which = None, output: Output = None
) -> None:
    """Undo the remedies in force on a job, or one of them."""
    from paceline.client import actions

    show(await actions.revert(access, job, remediation), output)


@on_cluster
async def evacuate(
    access: "Access",
    job: Job,
    node: Annotated[list[str], typer.Option(help="A node to leave. Give it again for more.")],
    output: Output = None,
) -> None:
    """Restart a job away from a node, with a checkpoint if it can save one. Brakes still hold."""
    from paceline.client import evacuation

    show(await evacuation.evacuate(access, job, node), output)


@on_cluster
async def pause(
    access: "Access",
    job: AnyJob = None,
    everything: _All = False,
    reason: Annotated[str | None, typer.Option(help="Shown wherever the pause is.")] = None,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="TIME", help="As 90m. By default, until resumed.")
    ] = None,
    output: Output = None,
) -> None:
    """Start no new remedy, on one job or on all. Training goes on."""
    from paceline.api.units import DURATION, span
    from paceline.client import actions

    if bool(job) == everything:
        fail("name a job, or give --all")
    if duration and not (re.fullmatch(DURATION, duration) and span(duration)):
        fail(f"--for takes a duration with a unit of s, m, h or d, as 90m, not {duration!r}")
    length = span(duration) if duration else None
    if job:
        show(await actions.pause(access, job, reason, length), output)
    else:
        show(await actions.pause_all(access, reason, length), output)


@on_cluster
async def resume(
    access: "Access",
    job: AnyJob = None,
    everything: _All = False,
    breaker: Annotated[bool, typer.Option("--breaker", help="Close the fleet's breaker.")] = False,
    output: Output = None,
) -> None:
    """End a pause, or close the breaker."""
    from paceline.client import actions

    if bool(job) == (everything or breaker):
        fail("name a job, or give --all or --breaker")
    if job:
        show(await actions.resume(access, job), output)
    else:
        done = await actions.release_brakes(access, unpause=everything, close_breaker=breaker)
        show(done, output)


@on_cluster
async def relearn(access: "Access", job: Job, output: Output = None) -> None:
    """Learn a job's healthy step time again, after its work has changed."""
    from paceline.client import actions

    show(await actions.relearn(access, job), output)


def show(done: "Done", output: Format | None) -> None:
    if output:
        output.print(done.changed)
    else:
        typer.echo("\n".join(done.lines))
