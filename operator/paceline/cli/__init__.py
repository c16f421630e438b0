"""`paceline`."""

import io
import sys
from typing import Annotated

import typer

from paceline import __version__
from paceline.cli.actions import approve, evacuate, pause, reject, relearn, resume, revert
from paceline.cli.analyze import analyze
from paceline.cli.attach import attach
from paceline.cli.cluster import AllNamespaces, Kubeconfig, KubeContext, Namespace
from paceline.cli.credentials import credentials
from paceline.cli.fabric import fabric
from paceline.cli.inspection import doctor, explain, record, report, status
from paceline.cli.nodes import nodes
from paceline.cli.operator import operator
from paceline.cli.plan import plan
from paceline.cli.render import render
from paceline.cli.replay import replay
from paceline.cli.run import run
from paceline.cli.validate import validate

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
for _panel, _commands in {
    "Look": (status, explain, nodes, fabric, doctor, record, report, attach),
    "Steer": (approve, reject, pause, resume, revert, evacuate, relearn),
    "With no cluster": (run, validate, render, replay, analyze, plan),
    "Run by the chart": (operator, credentials),
}.items():
    for _command in _commands:
        # The flags of the command that `run` is given are that command's own.
        _settings = {"allow_interspersed_args": _command is not run}
        app.command(rich_help_panel=_panel, context_settings=_settings)(_command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"paceline {__version__}")
        raise typer.Exit


@app.callback()
def paceline(
    ctx: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
    namespace: Namespace = None,
    all_namespaces: AllNamespaces = False,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Finds stragglers in training jobs on Kubernetes, and repairs the running job."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack the arrows and bars
        sys.stdout.reconfigure(errors="replace")
    # As with kubectl, these flags may also stand before the command.
    ctx.default_map = {ctx.invoked_subcommand or "": {k: v for k, v in ctx.params.items() if v}}
