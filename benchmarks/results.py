"""Prints a benchmark's table, and writes its figures."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table

FOLDER = Path(__file__).parents[1] / "build/bench"


def publish(
    name: str, figures: Mapping[str, float], title: str, rows: Iterable[Sequence[str]]
) -> None:
    """The first row is the heading."""
    heading, *body = rows
    table = Table(*heading, title=title, title_justify="left")
    for row in body:
        table.add_row(*row)
    Console().print(table)
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{name}.json").write_text(json.dumps(figures, indent=2) + "\n")
