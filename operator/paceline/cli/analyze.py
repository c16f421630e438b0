"""`paceline analyze`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from paceline.analysis.errors import AnalysisError
from paceline.cli.failure import fail


def analyze(
    paths: Annotated[
        list[Path],
        typer.Argument(
            help="NCCL Inspector files, flight recorder dumps, folders of them, or a store."
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a self-contained report.")
    ] = None,
    parquet: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write a Parquet store.")
    ] = None,
    sql: Annotated[
        str | None, typer.Option(metavar="QUERY", help="Query the table `operations` instead.")
    ] = None,
) -> None:
    """Say from saved logs why a job was slow, and whose fault it was. Needs no cluster."""
    from paceline.analysis import report, store, terminal
    from paceline.api.policy import StragglerPolicySpec
    from paceline.cli.reading import load_with_progress, tell

    out = Console(highlight=False)
    try:
        loaded = load_with_progress(paths)
        tell(loaded.notices)
        if parquet:
            store.write_store(loaded.operations, parquet.expanduser())
        if sql is None or html:
            result = report.analyze(loaded.operations, StragglerPolicySpec(), loaded.dumps.values())
            tell(result.notices)
            result.notices[:0] = loaded.notices
        if html:
            from paceline.analysis.html import render_html

            html.expanduser().write_text(render_html(result), "utf-8")

        if sql is not None:
            names, rows = store.query(loaded.operations, sql)
            if as_json:
                records = [dict(zip(names, row, strict=True)) for row in rows]
                typer.echo(json.dumps(records, indent=2, default=str))
            else:
                terminal.print_table(out, names, rows)
        elif as_json:
            typer.echo(json.dumps(result.to_json(), indent=2))
        else:
            terminal.print_report(result, out)
    except BrokenPipeError:
        raise
    except (AnalysisError, OSError) as error:
        fail(str(error))
