"""The pods of attached jobs. Each job has a watch of its own, which the server filters.

kopf's watches are fixed when it starts, and one on all pods would cost memory for each of them.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from functools import partial
from itertools import takewhile

from paceline import kube
from paceline.api.base import JOB_NAME_LABEL, Manifest
from paceline.api.job import TrainingJob
from paceline.controller.cache import Cache
from paceline.kube import ApiError, Kube
from paceline.workload.attached import members

log = logging.getLogger(__name__)

_RETRY_S = 2.0


class PodWatch:
    def __init__(self, api: Kube, job: TrainingJob, changed: Callable[[], None]) -> None:
        assert job.spec.attach
        self.job, self.pods = job.metadata, Cache()
        self.problem: str | None = None
        """Why the server refuses the selector."""
        self.listed = asyncio.Event()
        self._api, self._selector, self._changed = api, str(job.spec.attach.selector), changed
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while True:
            try:
                await self._list_and_follow()
            except ApiError as error:
                log.debug("%s/%s: will watch again: %s", self.job.namespace, self.job.name, error)
                if error.status in (400, 403):
                    self.problem = str(error)
                    self.listed.set()
            await asyncio.sleep(_RETRY_S)

    async def _list_and_follow(self) -> None:
        scope = kube.PODS, self._selector, self.job.namespace
        listing = await self._api.list_all(*scope)
        self.pods.replace(listing)
        self.problem = None
        self.listed.set()
        self._changed()
        async for body, deleted in self._api.watch(*scope, listing["metadata"]["resourceVersion"]):
            self.pods.follow(body, deleted)
            self._changed()


class Attachments:
    def __init__(self, api: Kube) -> None:
        self._api = api
        self._watches: dict[str, PodWatch] = {}
        """By the job's UID, the eldest first."""

    def follow(self, jobs: Iterable[TrainingJob], changed: Callable[[str], None]) -> None:
        """Watch for these jobs, given the eldest first, and for no others."""
        before, self._watches = self._watches, {}
        for job in jobs:
            uid = job.metadata.uid
            known = before.pop(uid, None)
            self._watches[uid] = known or PodWatch(self._api, job, partial(changed, uid))
        for watch in before.values():
            watch.task.cancel()
            watch.listed.set()

    def cache(self, job: TrainingJob) -> Cache:
        return watch.pods if (watch := self._watches.get(job.metadata.uid)) else Cache()

    async def obstacle(self, job: TrainingJob) -> tuple[str, str] | None:
        """Why it may not watch its pods, as a reason and a message. The elder claim holds."""
        own = self._watches[job.metadata.uid]
        await own.listed.wait()
        if own.problem:
            return "SelectorRefused", f"Its pods cannot be listed: {own.problem}"
        pods = members(own.pods.all())
        for pod in pods:
            if owner := pod["metadata"].get("labels", {}).get(JOB_NAME_LABEL):
                return _conflict(pod, owner)
        for elder in list(takewhile(lambda watch: watch is not own, self._watches.values())):
            if elder.job.namespace == own.job.namespace:
                await elder.listed.wait()
                if taken := [pod for pod in pods if elder.pods.get(pod["metadata"]["uid"])]:
                    return _conflict(taken[0], elder.job.name)
        return None


def _conflict(pod: Manifest, rival: str) -> tuple[str, str]:
    claim = f"Pod {pod['metadata']['name']} is already the TrainingJob {rival}'s"
    return "Conflict", f"{claim}. Delete one of the two, or give this one a narrower selector."
