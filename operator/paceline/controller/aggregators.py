"""Where a Fabric's aggregators are, who uses them, and the tickets that let a job in."""

import logging
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from paceline import kube
from paceline.api.base import Manifest
from paceline.api.fabric import Fabric
from paceline.api.job import TrainingJob
from paceline.api.reduction import Aggregator, AggregatorStatus
from paceline.controller.cluster import Cluster
from paceline.wire.tickets import Ticket, TicketError, read_key

log = logging.getLogger(__name__)

_SELECTOR = "app.kubernetes.io/name=paceline,app.kubernetes.io/component=aggregator"
_PODS_LISTED_EVERY_S = 5.0
_HOUR_S = 3600


@dataclass
class Aggregators:
    key_file: Path | None
    namespace: str
    """The chart's."""
    _pods: dict[str, Manifest] = field(default_factory=dict)
    _listed_at: float = -_PODS_LISTED_EVERY_S

    def ticket(self, job: TrainingJob, seats: int) -> str:
        """It holds for an hour or two, and is the same all hour, so as to rewrite no directive."""
        expires = (int(time.time()) // _HOUR_S + 2) * _HOUR_S
        try:
            return Ticket(job.metadata.uid, job.status.attempt, seats, expires).signed(self._key())
        except TicketError as error:
            log.warning("%s/%s: no ticket: %s", job.metadata.namespace, job.metadata.name, error)
            return ""

    async def survey(self, cluster: Cluster, fabric: Fabric) -> tuple[AggregatorStatus, ...]:
        if not fabric.spec.aggregators:
            return ()
        stale = time.monotonic() - self._listed_at >= _PODS_LISTED_EVERY_S
        if stale and any(aggregator.pod for aggregator in fabric.spec.aggregators):
            listing = await cluster.api.list_all(kube.PODS, _SELECTOR, self.namespace)
            self._pods = {pod["metadata"]["name"]: pod for pod in listing["items"]}
            self._listed_at = time.monotonic()
        users = defaultdict(set)
        for remediation in cluster.remediations():
            proposal, job = remediation.spec.proposal, remediation.spec.job
            if remediation.phase.in_force and proposal.fabric == fabric.metadata.name:
                for share in proposal.reduction.aggregators if proposal.reduction else ():
                    users[share.name].add(f"{remediation.metadata.namespace}/{job}")
        return tuple(
            self._locate(aggregator).replace(jobs=tuple(sorted(users[aggregator.name])))
            for aggregator in fabric.spec.aggregators
        )

    def _locate(self, aggregator: Aggregator) -> AggregatorStatus:
        status = AggregatorStatus(name=aggregator.name)
        try:
            self._key()
        except TicketError as error:
            return status.replace(problem=str(error))
        if not aggregator.pod:
            return status.replace(address=aggregator.address)
        if not (pod := self._pods.get(aggregator.pod)):
            advice = "the chart's aggregator.replicas makes them"
            return status.replace(problem=f"there is no aggregator pod {aggregator.pod}; {advice}")
        addresses = [each["ip"] for each in pod["status"].get("podIPs", ())]
        address = next((each for each in addresses if ":" not in each), None)
        if addresses and not address:
            return status.replace(problem=f"pod {aggregator.pod} has only IPv6, and needs IPv4")
        conditions = pod["status"].get("conditions", ())
        ready = any((c["type"], c["status"]) == ("Ready", "True") for c in conditions)
        if not ready or "deletionTimestamp" in pod["metadata"]:
            return status.replace(problem=f"pod {aggregator.pod} is not ready")
        return status.replace(address=address, node=pod["spec"]["nodeName"])

    def _key(self) -> bytes:
        if not self.key_file:
            raise TicketError("the operator was started without --aggregator-key")
        return read_key(self.key_file)
