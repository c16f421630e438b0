"""Gives each Fabric one task, and leads each agent's report to the Fabric that names its node."""

import asyncio
import logging
import time
from collections.abc import Callable

from paceline import kube
from paceline.api.orders import PLAIN_REPLY, Reply
from paceline.controller import metrics
from paceline.controller.cluster import Cluster
from paceline.controller.fabric import FabricReconciler
from paceline.kube import ApiError
from paceline.wire.paths import PathReport

log = logging.getLogger(__name__)

_LOOK_EVERY_S, _RETRY_S = 0.5, 1.0
# A very large fabric is looked at less often, so that it leaves the CPU to the jobs.
_REST_OVER_WORK, _LONGEST_REST_S = 3, 3.0


class Fabrics:
    def __init__(self, cluster: Cluster, new_keeper: Callable[[], FabricReconciler]) -> None:
        self._cluster, self._new_keeper = cluster, new_keeper
        self._keepers: dict[str, FabricReconciler] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._owners: dict[str, str] = {}

    def refresh(self) -> None:
        """After any change to the Fabrics."""
        fabrics = self._cluster.fabrics()
        self._owners = {
            node.name: fabric.metadata.uid
            for fabric in reversed(fabrics)
            for node in fabric.spec.nodes
        }
        for uid in {fabric.metadata.uid for fabric in fabrics} - self._keepers.keys():
            self._keepers[uid] = self._new_keeper()
            task = asyncio.create_task(self._keep(uid))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def on_report(self, node: str, report: PathReport | None) -> Reply:
        keeper = self._keepers.get(self._owners.get(node, ""))
        return Reply(member=True, orders=keeper.hear(node, report)) if keeper else PLAIN_REPLY

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _keep(self, uid: str) -> None:
        keeper, name = self._keepers[uid], ""
        try:
            while body := self._cluster[kube.FABRICS].get(uid):
                name, fabrics = body["metadata"]["name"], self._cluster.fabrics()
                place = [fabric.metadata.uid for fabric in fabrics].index(uid)
                try:
                    began = time.process_time()
                    wrote = await keeper.reconcile(body, fabrics[place], fabrics[:place])
                    rest_s = min(_LONGEST_REST_S, _REST_OVER_WORK * (time.process_time() - began))
                    await asyncio.sleep(0 if wrote else max(_LOOK_EVERY_S, rest_s))
                except Exception as error:
                    metrics.RECONCILE_ERRORS.inc()
                    unexpected = not isinstance(error, ApiError)
                    log.warning("Fabric %s: will retry: %s", name, error, exc_info=unexpected)
                    await asyncio.sleep(_RETRY_S)
        finally:
            del self._keepers[uid]
            metrics.forget_fabric(name)
            await keeper.close()
