"""A way for one process group's operations to go."""

from datetime import timedelta
from typing import Any

import torch

from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes.calls import Call


class Route:
    """It is given each call that the job makes in the group, whoever holds that."""

    keeps_bits = False
    """Whether its sums are taken in the same order as the job's own."""
    process_group: Any = None
    """Set if all of the group's operations go to this one, transfers and batches too."""
    uses_python_threads = False

    def __init__(self, group: Group, device: torch.device) -> None:
        """All of the group's ranks make it at once, in the background."""
        self.group, self.device = group, device

    def takes(self, call: Call) -> bool:
        """Other calls stay on the job's own connections. All ranks must answer alike."""
        raise NotImplementedError

    def begin(self, call: Call) -> Any:
        """Begins a call that it takes, and returns its Work, boxed."""
        raise NotImplementedError

    def begin_on_own(self, call: Call) -> Any:
        """Begins a call that it does not take."""
        return call.begin()

    def start(self) -> None:
        """Called on all ranks at the step from which they take the route. Raises CannotStart."""

    def begin_step(self) -> None:
        """Called between steps. A rank that has joined makes no steps."""

    def interrupt(self) -> None:
        """Fails the collectives that threads still wait for, and returns when they have stopped."""

    def abort(self) -> None:
        """The job has aborted its group, to be rid of all that waits in it."""
        self.interrupt()

    def close(self) -> None:
        """Frees what the route holds, once its collectives are through."""

    def _timeout(self, call: Call) -> timedelta:
        """How long the job's own group would wait for this call. A job may change that."""
        return call.timeout or self.group.timeout(self.device)
