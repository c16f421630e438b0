"""What the operator knows of the cluster, and the writes that keep that knowledge current."""

import logging
from datetime import UTC, datetime

from paceline import kube
from paceline.api.base import API_VERSION, JOB_UID_LABEL, Manifest, Notice
from paceline.api.job import TrainingJob
from paceline.api.policy import StragglerPolicy, StragglerPolicySpec
from paceline.controller import metrics
from paceline.controller.cache import Cache
from paceline.kube import ApiError, Kind, Kube

log = logging.getLogger(__name__)

WATCHED = {
    kube.POLICIES: "",
    kube.REMEDIATIONS: JOB_UID_LABEL,
    kube.JOBS: JOB_UID_LABEL,
    kube.PODS: JOB_UID_LABEL,
    kube.TRAINING_JOBS: "",
}
"""Each kind with its label selector. The server filters, so other pods cost no memory."""


class Cluster:
    def __init__(self, api: Kube) -> None:
        self.api = api
        self._caches = {kind: Cache() for kind in WATCHED}

    def __getitem__(self, kind: Kind) -> Cache:
        return self._caches[kind]

    async def list_everything(self) -> None:
        for kind, selector in WATCHED.items():
            try:
                self[kind].replace(await self.api.list_all(kind, selector))
            except ApiError as error:
                if error.status == 404:
                    raise ApiError(404, f"the CRD of {kind.name} is not installed") from None
                raise

    def policy(self, name: str) -> StragglerPolicySpec | None:
        named = (p for p in self[kube.POLICIES].all() if p["metadata"]["name"] == name)
        return next((StragglerPolicy.model_validate(body).spec for body in named), None)

    async def create(self, kind: Kind, body: Manifest) -> Manifest:
        return self[kind].put(await self.api.create(kind, body))

    async def set_status(self, kind: Kind, of: Manifest, status: Manifest) -> None:
        self[kind].put(await self.api.set_status(kind, of, status))
        metrics.STATUS_WRITES.labels(kind.name).inc()

    async def annotate(self, kind: Kind, of: Manifest, key: str, value: str) -> None:
        self[kind].put(await self.api.annotate(kind, of, key, value))

    async def announce(self, job: TrainingJob, notice: Notice) -> None:
        """Log the notice, and post it as an Event if the API server will have it."""
        owner, now = job.metadata, datetime.now(UTC)
        log.info("%s/%s: %s", owner.namespace, owner.name, notice.message)
        event = {
            # Named by time, which keeps the Events of one second in order.
            "metadata": {
                "name": f"{owner.name}.{now:%Y%m%d%H%M%S%f}",
                "namespace": owner.namespace,
            },
            "involvedObject": {
                "apiVersion": API_VERSION,
                "kind": kube.TRAINING_JOBS.name,
                "namespace": owner.namespace,
                "name": owner.name,
                "uid": owner.uid,
            },
            "type": "Warning" if notice.warning else "Normal",
            "reason": notice.reason,
            "message": notice.message,
            "source": {"component": "paceline"},
            "count": 1,
            "firstTimestamp": now.isoformat(),
            "lastTimestamp": now.isoformat(),
        }
        try:
            await self.api.create(kube.EVENTS, event)
        except ApiError as error:
            log.warning("%s/%s: an Event was lost: %s", owner.namespace, owner.name, error)
