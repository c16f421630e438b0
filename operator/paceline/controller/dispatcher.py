"""Gives each TrainingJob one task, and wakes it for whatever concerns it.

One task a job keeps each job's writes in order, and a slow job out of the others' way.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from paceline import kube
from paceline.api.base import Manifest
from paceline.api.orders import Reply
from paceline.controller import metrics
from paceline.controller.cache import job_uid_of
from paceline.controller.cluster import Cluster
from paceline.controller.fabrics import Fabrics
from paceline.controller.reconciler import Reconciler
from paceline.kube import ApiError, Kind
from paceline.wire.reports import Report

log = logging.getLogger(__name__)

# Silence is news too, and no event announces it.
_IDLE_PASS_S = 2.0
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.25, 15.0


class Worker:
    def __init__(self, cluster: Cluster, reconciler: Reconciler, uid: str) -> None:
        self.reconciler = reconciler
        self.due = asyncio.Event()
        self.task = asyncio.create_task(self._run(cluster, uid))

    async def _run(self, cluster: Cluster, uid: str) -> None:
        retry_s, name = _FIRST_RETRY_S, None
        while (body := cluster[kube.TRAINING_JOBS].get(uid)) and not _being_deleted(body):
            name = body["metadata"]["namespace"], body["metadata"]["name"]
            self.due.clear()
            try:
                await self.reconciler.reconcile(body)
            except Exception as error:
                metrics.RECONCILE_ERRORS.inc()
                unexpected = not isinstance(error, ApiError)
                log.warning("%s/%s: will retry: %s", *name, error, exc_info=unexpected)
                await asyncio.sleep(retry_s)
                retry_s = min(2 * retry_s, _LONGEST_RETRY_S)
                continue
            retry_s = _FIRST_RETRY_S
            ended = "completionTime" in body.get("status", {})
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.due.wait(), None if ended else _IDLE_PASS_S)
        if name:
            metrics.forget_job(*name)


class Dispatcher:
    def __init__(
        self, cluster: Cluster, fabrics: Fabrics, new_reconciler: Callable[[], Reconciler]
    ) -> None:
        self._cluster, self._fabrics, self._new_reconciler = cluster, fabrics, new_reconciler
        self._workers: dict[str, Worker] = {}
        self._reported_at: dict[str, float] = {}

    @property
    def reconcilers(self) -> dict[str, Reconciler]:
        """By the job's UID."""
        return {uid: worker.reconciler for uid, worker in self._workers.items()}

    def silences(self) -> dict[str, float]:
        """The seconds since each node last reported."""
        return {node: round(time.monotonic() - at, 1) for node, at in self._reported_at.items()}

    def wake_all(self) -> None:
        self._fabrics.refresh()
        jobs = self._cluster[kube.TRAINING_JOBS].all()
        for uid in {body["metadata"]["uid"] for body in jobs} | set(self._workers):
            self._wake(uid)

    def on_event(self, kind: Kind, body: Manifest, deleted: bool) -> None:
        uid = body["metadata"]["uid"]
        if deleted:
            self._cluster[kind].drop(uid)
        else:
            self._cluster[kind].put(body)
        if kind is kube.FABRICS:
            self._fabrics.refresh()
            for worker in self._workers.values():
                worker.due.set()
        # A policy's jobs see its change on their next idle pass.
        self._wake(uid if kind is kube.TRAINING_JOBS else job_uid_of(body))

    def on_report(self, node: str, report: Report) -> Reply:
        self._reported_at[node] = time.monotonic()
        for part in report.pods:
            pod = self._cluster[kube.PODS].get(part.pod_uid)
            worker = self._worker_for(pod) if pod else None
            if pod is None or worker is None:
                metrics.DROPPED_RECORDS.labels("unknown_pod").inc(len(part.records))
            elif pod["spec"].get("nodeName") != node:
                metrics.DROPPED_RECORDS.labels("other_node").inc(len(part.records))
            elif worker.reconciler.hear(pod, part, report.symptoms):
                worker.due.set()
        return self._fabrics.on_report(node, report.paths)

    async def stop(self) -> None:
        await self._fabrics.stop()
        tasks = [worker.task for worker in self._workers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _worker_for(self, pod: Manifest) -> Worker | None:
        job = self._cluster[kube.TRAINING_JOBS].get(job_uid_of(pod))
        if job and job["metadata"]["namespace"] == pod["metadata"]["namespace"]:
            return self._workers.get(job_uid_of(pod))
        return None

    def _wake(self, uid: str) -> None:
        if worker := self._workers.get(uid):
            worker.due.set()
        elif self._cluster[kube.TRAINING_JOBS].get(uid):
            worker = self._workers[uid] = Worker(self._cluster, self._new_reconciler(), uid)
            worker.task.add_done_callback(lambda _: self._workers.pop(uid))


def _being_deleted(body: Manifest) -> bool:
    return "deletionTimestamp" in body["metadata"]
