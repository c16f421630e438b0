"""`paceline replay`."""

import gc
import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from paceline.analysis.errors import AnalysisError
from paceline.cli.failure import fail

# A recording is millions of short-lived objects with no cycles, which the default sweeps in vain.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def replay(
    paths: Annotated[
        list[Path], typer.Argument(help="Recordings, folders of them, or NCCL Inspector's logs.")
    ],
    policy: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A StragglerPolicy. By default, the one that ran."),
    ] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A second one, to show beside it.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Try a policy on past incidents, with the operator's own code. Needs no cluster."""
    from paceline.analysis.replay import report
    from paceline.analysis.replay.sources import find_sources
    from paceline.analysis.replay.terminal import print_replay
    from paceline.cli.reading import load_with_progress, tell

    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    notices: list[str] = []
    try:
        trials = [report.trial_of(file, notices) for file in (policy, *filter(None, [against]))]
        report.replay(find_sources(paths, load_with_progress, notices), trials, notices)
    except (AnalysisError, OSError) as error:
        fail(str(error))
    notices = list(dict.fromkeys(notices))
    tell(notices)
    if as_json:
        typer.echo(json.dumps(report.to_json(trials, notices), indent=2))
    else:
        print_replay(trials, Console(highlight=False))
