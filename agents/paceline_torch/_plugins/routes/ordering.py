"""Keeps a backend's promises of order, for a group whose collectives go two ways.

A Work keeps its tensors alive, so as few are kept as will do.
"""

from typing import Any

from paceline_torch._plugins.routes.calls import Call
from paceline_torch._plugins.routes.futures import Result, future_of


class NcclOrder:
    """NCCL runs a group's collectives one after another. It is the stream that waits here."""

    def __init__(self) -> None:
        self._latest: Any = None
        self._was_on_route = False

    def before(self, call: Call, is_on_route: bool) -> None:
        if self._latest and is_on_route != self._was_on_route:
            self._latest.wait()

    def note(self, work: Any, is_on_route: bool) -> None:
        self._latest, self._was_on_route = work, is_on_route

    def leave_route(self) -> None:
        if self._latest and self._was_on_route:
            self._latest.wait()

    def forget_completed(self) -> None:
        if self._latest and self._latest.is_completed():
            self.forget()

    def forget(self) -> None:
        self._latest = None


class GlooOrder:
    """gloo's barrier, which stays on the job's own connections, waits for all earlier work."""

    def __init__(self) -> None:
        self._on_route: list[Result] = []

    def before(self, call: Call, is_on_route: bool) -> None:
        if call.operator.name == "barrier" and not is_on_route:
            self.forget_completed()
            for result in self._on_route:
                result.wait()

    def note(self, work: Any, is_on_route: bool) -> None:
        self.forget_completed()
        if is_on_route and (result := future_of(work)):
            self._on_route.append(result)

    def leave_route(self) -> None:
        """A route is closed a step after its end, and its threads finish their work first."""

    def forget_completed(self) -> None:
        self._on_route = [result for result in self._on_route if not result.done()]

    def forget(self) -> None:
        self._on_route = []
