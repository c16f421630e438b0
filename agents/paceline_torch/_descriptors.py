"""Keeps a remedy from taking the file descriptors that the job needs."""

import resource
from pathlib import Path

from paceline.wire.directive import DirectiveError

_LEFT_TO_THE_JOB = 128


def check_descriptors(needed: int) -> None:
    """Raises DirectiveError unless the process can open so many more, and still has some left."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        spare = limit - len(list(Path("/proc/self/fd").iterdir()))
    except OSError:  # not even one is left for the listing
        spare = 0
    if spare < needed + _LEFT_TO_THE_JOB:
        raise DirectiveError(
            f"unfit: it needs {needed} file descriptors and leaves {_LEFT_TO_THE_JOB} to the job, "
            f"but a rank has only {spare} to spare (ulimit -n is {limit})"
        )
