"""Undoes a lab when its owner is done with it, however the owner ends.

The work is done by a separate process that waits for a pipe to close, so that neither a second
Ctrl-C nor SIGKILL can cut it short.
"""

import subprocess
import sys
from pathlib import Path
from typing import Self

from paceline_lab.host import LabError, python_module
from paceline_lab.ledger import Ledger


class Janitor:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process = subprocess.Popen(
            [*python_module(__name__), folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._last_word = b""

    def dismiss(self) -> None:
        """Leave the lab standing."""
        self._last_word = b"keep"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate(self._last_word)
        if self._process.returncode:
            raise LabError(f"parts of the lab in {self._folder} could not be removed")


if __name__ == "__main__":
    if not sys.stdin.read():
        Ledger(Path(sys.argv[1])).undo()
