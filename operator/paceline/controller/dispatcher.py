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
from paceline.controller.job import JobReconciler
from paceline.kube import ApiError, Kind
from paceline.wire.reports import Report

log = logging.getLogger(__name__)

_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.25, 15.0
_NODE_FORGOTTEN_AFTER_S = 3600


class Worker:
    def __init__(
        self, cluster: Cluster, reconciler: JobReconciler, uid: str, roster: dict[str, "Worker"]
    ) -> None:
        self.reconciler, self.due = reconciler, asyncio.Event()
        self._roster, self._enrolled = roster, set[str]()
        self.task = asyncio.create_task(self._run(cluster, uid))

    async def _run(self, cluster: Cluster, uid: str) -> None:
        retry_s, name = _FIRST_RETRY_S, None
        while (body := cluster[kube.TRAINING_JOBS].get(uid)) and not _being_deleted(body):
            name = body["metadata"]["namespace"], body["metadata"]["name"]
            self.due.clear()
            try:
                idle_s = await self.reconciler.reconcile(body)
            except Exception as error:
                metrics.RECONCILE_ERRORS.inc()
                unexpected = not isinstance(error, ApiError)
                log.warning("%s/%s: will retry: %s", *name, error, exc_info=unexpected)
                await asyncio.sleep(retry_s)
                retry_s = min(2 * retry_s, _LONGEST_RETRY_S)
                continue
            finally:
                self._enrol(set(self.reconciler.hosts))
            retry_s = _FIRST_RETRY_S
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.due.wait(), idle_s)
        self._enrol(set())
        if name:
            metrics.forget_job(*name)

    def _enrol(self, pods: set[str]) -> None:
        for uid in self._enrolled - pods:
            if self._roster.get(uid) is self:
                del self._roster[uid]
        self._roster.update(dict.fromkeys(pods, self))
        self._enrolled = pods


class Dispatcher:
    def __init__(
        self, cluster: Cluster, fabrics: Fabrics, new_reconciler: Callable[[], JobReconciler]
    ) -> None:
        self._cluster, self._fabrics, self._new_reconciler = cluster, fabrics, new_reconciler
        self._workers: dict[str, Worker] = {}
        self._roster: dict[str, Worker] = {}
        """By the UIDs of their jobs' pods."""
        self._reported_at: dict[str, float] = {}

    @property
    def reconcilers(self) -> dict[str, JobReconciler]:
        """By the job's UID."""
        return {uid: worker.reconciler for uid, worker in self._workers.items()}

    def silences(self) -> dict[str, float]:
        """The seconds since each node last reported."""
        return {node: round(time.monotonic() - at, 1) for node, at in self._reported_at.items()}

    def wake_all(self) -> None:
        self._fabrics.refresh()
        self._follow_attachments()
        jobs = self._cluster[kube.TRAINING_JOBS].all()
        for uid in {body["metadata"]["uid"] for body in jobs} | set(self._workers):
            self._wake(uid)
        since = time.monotonic() - _NODE_FORGOTTEN_AFTER_S
        self._reported_at = {node: at for node, at in self._reported_at.items() if at > since}

    def on_event(self, kind: Kind, body: Manifest, deleted: bool) -> None:
        uid = body["metadata"]["uid"]
        if not deleted and not self._cluster[kind].get(uid):
            metrics.show_watch_lag(kind.name, body["metadata"]["creationTimestamp"])
        self._cluster[kind].follow(body, deleted)
        if kind is kube.FABRICS:
            self._fabrics.refresh()
            for worker in self._workers.values():
                worker.due.set()
        if kind is kube.TRAINING_JOBS and "attach" in body["spec"]:
            self._follow_attachments()
        # A policy's jobs see its change on their next idle pass.
        self._wake(uid if kind is kube.TRAINING_JOBS else job_uid_of(body))

    def on_report(self, node: str, report: Report) -> Reply:
        self._reported_at[node], strangers = time.monotonic(), []
        for part in report.pods:
            worker = self._roster.get(part.pod_uid)
            host = worker.reconciler.hosts.get(part.pod_uid) if worker else None
            if worker is None or host is None or host.node != node:
                reason = "other_node" if host else "unknown_pod"
                metrics.DROPPED_RECORDS.labels(reason).inc(len(part.records) + len(part.pulses))
                strangers.append(part.pod_uid)
            elif worker.reconciler.hear(host, part, report.symptoms):
                worker.due.set()
        reply = self._fabrics.on_report(node, report.paths)
        return reply.replace(strangers=tuple(strangers)) if strangers else reply

    async def stop(self) -> None:
        await self._fabrics.stop()
        self._cluster.attachments.follow((), self._wake)
        tasks = [worker.task for worker in self._workers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _follow_attachments(self) -> None:
        jobs = (job for job in self._cluster.training_jobs() if job.spec.attach)
        self._cluster.attachments.follow((j for j in jobs if not j.status.phase.ended), self._wake)

    def _wake(self, uid: str) -> None:
        if worker := self._workers.get(uid):
            worker.due.set()
        elif self._cluster[kube.TRAINING_JOBS].get(uid):
            worker = Worker(self._cluster, self._new_reconciler(), uid, self._roster)
            self._workers[uid] = worker
            worker.task.add_done_callback(lambda _: self._workers.pop(uid))


def _being_deleted(body: Manifest) -> bool:
    return "deletionTimestamp" in body["metadata"]
