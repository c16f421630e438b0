"""Keeps the NodeRecords up to date with the jobs, and each suspect Node marked."""

import asyncio
import logging
from collections import defaultdict
from datetime import datetime

from paceline import kube
from paceline.api.base import Event, Manifest, Metadata
from paceline.api.diagnosis import Health
from paceline.api.nodes import NODE_CONDITION, NODE_TAINT, Incident, NodeRecord, NodeRecordStatus
from paceline.api.units import share
from paceline.controller import metrics
from paceline.controller.cluster import Cluster
from paceline.kube import ApiError
from paceline.policy import node_memory

log = logging.getLogger(__name__)

_PERIOD_S = 2.0
_TAINTED = "Tainted"
_OVER_THE_CAP = "Not tainted, since suspectNodes.taintAtMost allows no more"
_FORBIDDEN = (
    "The operator may not change taints. Set suspectNodes.taint in the chart's defaultPolicy"
)


class NodeKeeper:
    """Every operator records its own jobs' incidents. Only the primary one marks Nodes."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._nodes: tuple[datetime, int] | None = None
        """When they were counted, and how many there were."""

    async def keep_up(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD_S)
            await self.reconcile()

    async def reconcile(self) -> None:
        cluster, now = self._cluster, self._cluster.now().replace(microsecond=0)
        rules, scope, records = cluster.node_rules(), cluster.scope, cluster.node_records()
        seen, clean = defaultdict[str, list[Incident]](list), set[str]()
        dropped: list[node_memory.IncidentKey] = []
        for job in cluster.training_jobs():
            remediations = cluster.remediations_of(job)
            for node, incident in node_memory.incidents_of(job, remediations, now):
                seen[node] += [incident] * bool(incident.weight(rules, now))
            dropped += node_memory.acquitted(job, remediations)
            if records and job.status.health is Health.HEALTHY and not job.status.findings:
                clean |= {pod["spec"].get("nodeName") for pod in cluster.pods_of(job)}

        def is_ours(namespace: str) -> bool:
            return not scope.namespaces or namespace in scope.namespaces

        new = {node for node in seen if seen[node]} - {record.metadata.name for record in records}
        records += (NodeRecord(metadata=Metadata(name=node)) for node in sorted(new))
        for record in sorted(records, key=lambda record: -record.gpu_hours(rules, now)):
            node = record.metadata.name
            status = node_memory.followed(
                record.status, seen[node], dropped, is_ours, node in clean, rules, now
            )
            try:
                if scope.fabrics:
                    status = await self._marked(record.replace(status=status), now)
                await self._store(record, status)
            except ApiError as error:
                log.warning("The record of %s will be brought up to date later: %s", node, error)
        if scope.fabrics:
            metrics.show_nodes(cluster.node_records(), rules, now)

    async def _store(self, record: NodeRecord, status: NodeRecordStatus) -> None:
        cluster, name = self._cluster, record.metadata.name
        body = cluster[kube.NODE_RECORDS].get(record.metadata.uid)
        if body and cluster.parsed(kube.NODE_RECORDS, body) is not record:
            return  # it has changed since this pass began
        if not (status.incidents or status.suspect or status.taint or record.spec.suspect):
            # An evacuation that is still in force would bring a cleared incident back.
            if body and not record.spec.cleared_at:
                await cluster.delete(kube.NODE_RECORDS, body)
            elif body and status != record.status:
                await cluster.set_status(kube.NODE_RECORDS, body, status.to_manifest())
        elif status != record.status:
            body = body or await cluster.create(kube.NODE_RECORDS, {"metadata": {"name": name}})
            await cluster.set_status(kube.NODE_RECORDS, body, status.to_manifest())

    async def _marked(self, record: NodeRecord, now: datetime) -> NodeRecordStatus:
        """The Node is written first, so that the record never claims a mark that is not there."""
        rules, status, node = self._cluster.node_rules(), record.status, record.metadata.name
        why = node_memory.why_suspect(record, rules, now)
        if why != status.reason:
            await self._set_condition(node, why, now)
        taint = status.taint
        if why and rules.taint and taint not in (_TAINTED, _FORBIDDEN):
            taint = (
                await self._set_taint(node, True) if await self._may_taint(now) else _OVER_THE_CAP
            )
        elif taint and not (why and rules.taint):
            taint = await self._set_taint(node, False) if taint == _TAINTED else None
        return status.replace(suspect=bool(why), reason=why, taint=taint)

    async def _set_condition(self, node: str, why: str | None, now: datetime) -> None:
        event = (
            Event("SuspectNode", f"{why}. After repair: paceline nodes clear {node}", warning=True)
            if why
            else Event("NodeCleared", "No incident counts against it any longer.")
        )
        condition = {"type": NODE_CONDITION, "status": str(bool(why)), "reason": event.reason}
        condition |= {"message": event.message, "lastTransitionTime": now.isoformat()}
        try:
            await self._cluster.api.set_condition(kube.NODES, node, condition)
        except ApiError as error:
            if error.status != 404:
                raise
        # kubectl finds a Node's Events by its name in place of its UID, as the kubelet gives them.
        await self._cluster.announce(kube.NODES, Metadata(name=node, uid=node), event)

    async def _may_taint(self, now: datetime) -> bool:
        cluster = self._cluster
        if not self._nodes or (now - self._nodes[0]).total_seconds() > 60:
            self._nodes = now, len(await cluster.api.names(kube.NODES))
        tainted = sum(record.status.taint == _TAINTED for record in cluster.node_records())
        return tainted + 1 <= share(cluster.node_rules().taint_at_most) * self._nodes[1]

    async def _set_taint(self, name: str, wanted: bool) -> str | None:
        api = self._cluster.api
        try:
            if node := await api.get(kube.NODES, "", name):
                taints = [t for t in node["spec"].get("taints", ()) if t["key"] != NODE_TAINT]
                taints += [{"key": NODE_TAINT, "effect": "NoSchedule"}] * wanted
                as_read: Manifest = {"resourceVersion": node["metadata"]["resourceVersion"]}
                await api.patch(kube.NODES, node, {"metadata": as_read, "spec": {"taints": taints}})
        except ApiError as error:
            if error.status != 403 or not wanted:
                raise
            return _FORBIDDEN
        return _TAINTED if wanted else None
