"""`paceline`."""

from typing import Annotated

import typer

from paceline import __version__
from paceline.cli.analyze import analyze
from paceline.cli.fabric import fabric
from paceline.cli.operator import operator
from paceline.cli.plan import plan
from paceline.cli.replay import replay

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(analyze)
app.command()(replay)
app.command()(plan)
app.command()(fabric)
app.command()(operator)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"paceline {__version__}")
        raise typer.Exit


@app.callback()
def paceline(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Finds stragglers in training jobs on Kubernetes, and repairs the running job."""
