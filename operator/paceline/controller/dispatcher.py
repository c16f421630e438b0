"""Leads each watch event and each agent's report to the reconciler that it concerns."""

import time
from sys import intern

from paceline import kube
from paceline.api.base import Manifest
from paceline.api.orders import PLAIN_REPLY, Reply
from paceline.controller import metrics
from paceline.controller.cache import job_uid_of
from paceline.controller.cluster import Cluster
from paceline.controller.fabric import FabricReconciler
from paceline.controller.job import JobReconciler, Roster
from paceline.controller.worker import Workers
from paceline.kube import Kind
from paceline.wire.reports import MAX_INTERFACES, Report

_NODE_FORGOTTEN_AFTER_S = 3600


class Dispatcher:
    def __init__(
        self,
        cluster: Cluster,
        jobs: Workers[JobReconciler],
        fabrics: Workers[FabricReconciler],
        roster: Roster,
    ) -> None:
        self._cluster, self.jobs, self._fabrics, self._roster = cluster, jobs, fabrics, roster
        self._fabric_of: dict[str, str] = {}
        """The UID of the eldest Fabric that names each node."""
        self._reported_at: dict[str, float] = {}
        self.interfaces: dict[str, tuple[str, ...]] = {}

    def silences(self) -> dict[str, float]:
        """The seconds since each node last reported."""
        return {node: round(time.monotonic() - at, 1) for node, at in self._reported_at.items()}

    def wake_all(self) -> None:
        self._follow_attachments()
        self._follow_fabrics()
        since = time.monotonic() - _NODE_FORGOTTEN_AFTER_S
        self._reported_at = {node: at for node, at in self._reported_at.items() if at > since}
        self.interfaces = {n: own for n, own in self.interfaces.items() if n in self._reported_at}

    def on_event(self, kind: Kind, body: Manifest, deleted: bool) -> None:
        uid = body["metadata"]["uid"]
        if not deleted and not self._cluster[kind].get(uid):
            metrics.show_watch_lag(kind.name, body["metadata"]["creationTimestamp"])
        self._cluster[kind].follow(body, deleted)
        if kind is kube.FABRICS:
            self._follow_fabrics()
        if kind is kube.TRAINING_JOBS and "attach" in body["spec"]:
            self._follow_attachments()
        # A policy's jobs see its change on their next idle pass.
        self.jobs.wake(uid if kind is kube.TRAINING_JOBS else job_uid_of(body))

    def on_report(self, node: str, report: Report) -> Reply:
        self._reported_at[node], strangers = time.monotonic(), []
        if report.interfaces:
            self.interfaces[node] = tuple(map(intern, report.interfaces[:MAX_INTERFACES]))
        for part in report.pods:
            uid, host = self._roster.get(part.pod_uid, ("", None))
            if host is None or host.node != node:
                reason = "other_node" if host else "unknown_pod"
                metrics.DROPPED_RECORDS.labels(reason).inc(len(part.records) + len(part.pulses))
                strangers.append(part.pod_uid)
            elif self.jobs.reconcilers[uid].ingest(host, part, report.symptoms):
                self.jobs.wake(uid)
        fabric = self._fabrics.reconcilers.get(self._fabric_of.get(node, ""))
        reply = fabric.ingest(node, report.paths) if fabric else PLAIN_REPLY
        return reply.replace(strangers=tuple(strangers)) if strangers else reply

    def _follow_fabrics(self) -> None:
        """An unreadable Fabric keeps its nodes, so that their agents keep its plan."""
        self._fabric_of = {
            node["name"]: body["metadata"]["uid"]
            for body in reversed(self._cluster.by_age(kube.FABRICS))
            for node in body["spec"]["nodes"]
        }
        self._fabrics.wake_all()
        self.jobs.wake_all()

    def _follow_attachments(self) -> None:
        attached = (job for job in self._cluster.training_jobs() if job.spec.attach)
        running = (job for job in attached if not job.status.phase.ended)
        self._cluster.attachments.follow(running, self.jobs.wake)
