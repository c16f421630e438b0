from typing import NoReturn

import typer


def fail(message: str, code: int = 1) -> NoReturn:
    typer.echo(f"error: {_printable(message)}", err=True)
    raise typer.Exit(code)


def warn(message: str) -> None:
    typer.echo(f"warning: {_printable(message)}", err=True)


def _printable(message: str) -> str:
    """It may repeat a name or a value from a file, which must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in message)
