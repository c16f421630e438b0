"""Gives each object of a kind one task, which reconciles it whenever it is due.

One task an object keeps its writes in order, and a slow object out of the others' way.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from paceline.api.base import Event, Manifest, Metadata
from paceline.controller import metrics
from paceline.controller.cluster import Cluster
from paceline.kube import ApiError, Kind

log = logging.getLogger(__name__)

_FIRST_RETRY_S = 0.25
_UNREADABLE = "This operator cannot read it, and leaves it alone. Did a later release write it?"


class Reconciler(Protocol):
    async def reconcile(self, body: Manifest) -> float | None:
        """Returns the seconds until the next pass is due, if nothing calls for one sooner."""

    async def close(self) -> None:
        """The object is gone, or the operator stops."""


R = TypeVar("R", bound=Reconciler)


class Workers(Generic[R]):
    def __init__(
        self,
        cluster: Cluster,
        kind: Kind,
        new_reconciler: Callable[[], R],
        tasks: asyncio.TaskGroup,
        longest_retry_s: float,
    ) -> None:
        self._cluster, self._kind, self._new_reconciler = cluster, kind, new_reconciler
        self._tasks, self._longest_retry_s = tasks, longest_retry_s
        self._due: dict[str, asyncio.Event] = {}
        self.reconcilers: dict[str, R] = {}
        """By their objects' UIDs."""

    def wake(self, uid: str) -> None:
        if uid in self._due:
            self._due[uid].set()
        elif self._cluster[self._kind].get(uid):
            self._due[uid], self.reconcilers[uid] = asyncio.Event(), self._new_reconciler()
            self._tasks.create_task(self._run(uid))

    def wake_all(self) -> None:
        listed = {body["metadata"]["uid"] for body in self._cluster[self._kind].all()}
        for uid in listed | self._due.keys():
            self.wake(uid)

    async def _run(self, uid: str) -> None:
        due, reconciler = self._due[uid], self.reconcilers[uid]
        retry_s, readable = _FIRST_RETRY_S, True
        try:
            while body := self._cluster[self._kind].get(uid):
                due.clear()
                was_readable, readable = readable, bool(self._cluster.parsed(self._kind, body))
                try:
                    idle_s = await reconciler.reconcile(body) if readable else None
                except Exception as error:
                    metrics.RECONCILE_ERRORS.inc()
                    path, unexpected = self._kind.path_of(body), not isinstance(error, ApiError)
                    log.warning("%s: will retry: %s", path, error, exc_info=unexpected)
                    await asyncio.sleep(retry_s)
                    retry_s = min(2 * retry_s, self._longest_retry_s)
                    continue
                if was_readable and not readable:
                    event = Event("Unreadable", _UNREADABLE, warning=True)
                    await self._cluster.announce(self._kind, Metadata(**body["metadata"]), event)
                retry_s = _FIRST_RETRY_S
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(idle_s):
                        await due.wait()
        finally:
            del self._due[uid], self.reconcilers[uid]
            await reconciler.close()
