"""`paceline plan`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from paceline.analysis.errors import AnalysisError
from paceline.cli.failure import fail


def plan(
    file: Annotated[Path, typer.Argument(help="A pipeline's shape and times, as YAML or JSON.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw the plan.")] = None,
) -> None:
    """Find a pipeline's best order under slow links and a memory cap. Needs no cluster."""
    from paceline.analysis.plans.case import read_case
    from paceline.analysis.plans.study import study, with_more_memory
    from paceline.analysis.plans.svg import render_svg
    from paceline.analysis.plans.terminal import print_memory, print_study

    try:
        name, problem = read_case(file)
        if svg and svg.exists() and svg.samefile(file):
            fail(f"--svg would overwrite {file}")
        result = study(problem)
        if svg:
            svg.write_text(render_svg(name, result), "utf-8")
    except AnalysisError as error:
        fail(str(error))
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}")

    if as_json:
        typer.echo(json.dumps(result.to_json(), indent=2))
    else:
        console = Console(highlight=False)
        print_study(name, result, console)
        print_memory(result, with_more_memory(result), console)
