"""Keeps the brakes on all jobs in step with their ConfigMap, which outlasts the operator."""

import asyncio
import logging

from paceline import kube
from paceline.api.fleet import BRAKES_CONFIG_MAP, FleetBrakes
from paceline.controller import metrics
from paceline.controller.cluster import Cluster
from paceline.kube import ApiError
from paceline.policy.breaker import BreakerLimits, follow_breaker

log = logging.getLogger(__name__)

# It is polled, since kopf would watch it with the right to list every ConfigMap in the cluster.
_POLL_S = 1.0


class Brakes:
    def __init__(self, cluster: Cluster, namespace: str, limits: BreakerLimits) -> None:
        self._cluster, self._namespace, self._limits = cluster, namespace, limits
        self.current = self._unreadable("has yet to be read")

    async def keep_up(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            await self.refresh()

    async def refresh(self) -> None:
        before = self.current
        try:
            await self._follow()
        except ApiError as error:
            if error.status == 403:
                self.current = self._unreadable("is forbidden to the operator")
            log.debug("The brakes could not be brought up to date: %s", error)
        if self.current.breaker and self.current.breaker != before.breaker:
            log.warning("The breaker is open: %s", self.current.breaker)
        metrics.BREAKER_OPEN.set(bool(self.current.breaker))
        metrics.ALL_PAUSED.set(self.current.paused)

    async def _follow(self) -> None:
        cluster, now = self._cluster, self._cluster.now().replace(microsecond=0)
        body = await cluster.api.get(kube.CONFIG_MAPS, self._namespace, BRAKES_CONFIG_MAP)
        if body is None:
            self.current = self._unreadable("is missing")
            return
        stored = FleetBrakes.from_data(body.get("data") or {}, now)
        jobs = [job.status for job in cluster.training_jobs()]
        self.current = follow_breaker(stored, jobs, cluster.remediations(), self._limits, now)
        if self.current != stored:
            as_read = {"resourceVersion": body["metadata"]["resourceVersion"]}
            patch = {"metadata": as_read, "data": self.current.breaker_data()}
            await cluster.api.patch(kube.CONFIG_MAPS, body, patch)

    def _unreadable(self, why: str) -> FleetBrakes:
        """It might say pause, so nothing may start."""
        return FleetBrakes(breaker=f"the ConfigMap {self._namespace}/{BRAKES_CONFIG_MAP} {why}")
