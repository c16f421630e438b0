"""`paceline run`."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.text import Text

from paceline.cli.failure import fail
from paceline.local import process
from paceline.wire.channels import MAX_ACTIVATIONS_ENV

if TYPE_CHECKING:
    from paceline.api.base import Event

# As a shell gives them.
_CANNOT_RUN, _NOT_FOUND = 126, 127


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Such as torchrun train.py.")
    ],
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep a recording for `paceline replay`.")
    ] = None,
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A StragglerPolicy. By default, `default`.")
    ] = None,
    max_activations: Annotated[
        int | None, typer.Option(min=1, help="A pipeline rank's cap. By default, it is measured.")
    ] = None,
) -> None:
    """Watch and repair a torch command on this machine, unmodified. Needs no cluster or root.

    The command keeps its input, output, signals and exit status. Paceline writes to standard error.
    """
    process.hold_signals()
    from paceline.analysis.errors import AnalysisError
    from paceline.analysis.replay.policy_file import read_policies
    from paceline.api.policy import DEFAULT_POLICY
    from paceline.local.job import LocalJob
    from paceline.local.monitor import Monitor

    if not (shutil.which(command[0]) or os.sep in command[0]):
        fail(f"there is no command {command[0]!r} on the PATH", _NOT_FOUND)
    with tempfile.TemporaryDirectory(prefix="paceline-", ignore_cleanup_errors=True) as folder:
        job = LocalJob(Path(folder))
        try:
            if policy:
                policies = read_policies(policy)
                job.policy = policies.get(DEFAULT_POLICY) or next(iter(policies.values()))
            environment = job.instrument(os.environ)
            monitor = Monitor(job, record, _tell)
        except AnalysisError as error:
            fail(str(error))
        except OSError as error:
            fail(f"{error.filename}: {error.strerror}")
        if max_activations:
            environment[MAX_ACTIVATIONS_ENV] = str(max_activations)
        try:
            pid = process.start(command, environment)
        except OSError as error:
            code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
            fail(f"{command[0]}: {error.strerror}", code)
        with process.Witness() as witness, monitor:
            code = process.wait(pid, witness)
    process.end_likewise(code)


def _tell(event: "Event") -> None:
    from paceline.analysis.terminal import plain

    line = Text.assemble(("paceline: ", "bold"), plain(event.message, "yellow" * event.warning))
    Console(stderr=True, highlight=False).print(line, soft_wrap=True)
