"""What the operator knows of the cluster, and the writes that keep that knowledge current."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import cast

from pydantic import ValidationError

from paceline import kube
from paceline.api.base import JOB_UID_LABEL, Event, Manifest, Metadata, Resource
from paceline.api.fabric import Fabric
from paceline.api.job import TrainingJob
from paceline.api.nodes import NodeRecord
from paceline.api.policy import DEFAULT_POLICY, StragglerPolicy, StragglerPolicySpec, SuspectNodes
from paceline.api.remediation import Remediation
from paceline.controller import metrics
from paceline.controller.attachments import Attachments
from paceline.controller.cache import Cache
from paceline.kube import ApiError, Kind, Kube
from paceline.policy.node_memory import disfavoured
from paceline.workload.attached import members
from paceline.workload.render import attempt_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scope:
    """One operator's share of the cluster."""

    namespaces: tuple[str, ...] = ()
    """With none, all."""
    fabrics: bool = True

    @property
    def watched(self) -> dict[Kind, str]:
        """Each kind with its label selector. The server filters, so other pods cost no memory."""
        return {
            kind: labels for kind, labels in _KINDS.items() if self.fabrics or kind != kube.FABRICS
        }


_KINDS = {
    kube.POLICIES: "",
    kube.FABRICS: "",
    kube.NODE_RECORDS: "",
    kube.REMEDIATIONS: JOB_UID_LABEL,
    kube.JOBS: JOB_UID_LABEL,
    kube.PODS: JOB_UID_LABEL,
    kube.TRAINING_JOBS: "",
}
_CLUSTER_WIDE = kube.POLICIES, kube.FABRICS, kube.NODE_RECORDS
_MODELS: dict[Kind, type[Resource]] = {
    kube.POLICIES: StragglerPolicy,
    kube.FABRICS: Fabric,
    kube.NODE_RECORDS: NodeRecord,
    kube.REMEDIATIONS: Remediation,
    kube.TRAINING_JOBS: TrainingJob,
}


class Cluster:
    def __init__(
        self, api: Kube, scope: Scope, clock: Callable[[], datetime] = lambda: datetime.now(UTC)
    ) -> None:
        self.api, self.scope, self.now, self.attachments = api, scope, clock, Attachments(api)
        self._caches = {kind: Cache() for kind in _KINDS}
        self._parsed: dict[Kind, dict[str, tuple[str, Resource | None]]] = {k: {} for k in _MODELS}
        """By UID, with the version that was parsed."""

    def __getitem__(self, kind: Kind) -> Cache:
        return self._caches[kind]

    async def list_everything(self) -> None:
        for kind, selector in self.scope.watched.items():
            everywhere = kind in _CLUSTER_WIDE or not self.scope.namespaces
            for namespace in ("",) if everywhere else self.scope.namespaces:
                try:
                    listing = await self.api.list_all(kind, selector, namespace)
                except ApiError as error:
                    if error.status == 404:
                        raise ApiError(404, f"the CRD of {kind.name} is not installed") from None
                    raise
                self[kind].replace(listing, namespace)

    def pods_of(self, job: TrainingJob) -> list[Manifest]:
        """Those of its present attempt."""
        if job.spec.attach:
            return members(self.attachments.cache(job).all()) if job.status.attachment else []
        name = attempt_name(job)
        return [pod for pod in self[kube.PODS].of_job(job.metadata) if _maker(pod) == name]

    def pods_of_any_attempt(self, job: TrainingJob) -> list[Manifest]:
        labelled = self[kube.PODS].of_job(job.metadata)
        return [pod for pod in labelled if _maker(pod).rpartition("-")[0] == job.metadata.name]

    def policy(self, name: str) -> StragglerPolicySpec | None:
        policies = cast("list[StragglerPolicy]", self._models(kube.POLICIES))
        return next((policy.spec for policy in policies if policy.metadata.name == name), None)

    def policy_of(self, job: TrainingJob) -> StragglerPolicySpec | None:
        """None if it is missing, or forbidden to the job's namespace."""
        policy = self.policy(job.policy)
        return policy if policy and policy.admits(job.metadata.namespace) else None

    def remediations_of(self, job: TrainingJob) -> list[Remediation]:
        """The oldest first."""
        own = (
            self.parsed(kube.REMEDIATIONS, b) for b in self[kube.REMEDIATIONS].of_job(job.metadata)
        )
        return sorted(
            cast("list[Remediation]", filter(None, own)), key=lambda remediation: remediation.number
        )

    def fabrics(self) -> list[Fabric]:
        """The eldest first."""
        return cast("list[Fabric]", self._models(kube.FABRICS))

    def node_records(self) -> list[NodeRecord]:
        return cast("list[NodeRecord]", self._models(kube.NODE_RECORDS))

    def node_rules(self) -> SuspectNodes:
        return (self.policy(DEFAULT_POLICY) or StragglerPolicySpec()).suspect_nodes

    def disfavoured_nodes(self, job: TrainingJob) -> dict[str, str]:
        """With the reason for each."""
        records, namespace = self.node_records(), job.metadata.namespace
        return disfavoured(records, namespace, self.node_rules(), self.now())

    def training_jobs(self) -> list[TrainingJob]:
        return cast("list[TrainingJob]", self._models(kube.TRAINING_JOBS))

    def remediations(self) -> list[Remediation]:
        return cast("list[Remediation]", self._models(kube.REMEDIATIONS))

    def by_age(self, kind: Kind) -> list[Manifest]:
        return sorted(self[kind].all(), key=_age)

    def parsed(self, kind: Kind, body: Manifest) -> Resource | None:
        """None if it cannot be read, as after a rollback. Each version is parsed once."""
        uid, version = body["metadata"]["uid"], body["metadata"]["resourceVersion"]
        known = self._parsed[kind]
        if uid not in known or known[uid][0] != version:
            try:
                known[uid] = version, _MODELS[kind].model_validate(body)
            except ValidationError as error:
                # Without the values, which may be a pod's secrets.
                faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
                log.error("Skipping %s: %s", kind.path_of(body), "; ".join(faults))
                known[uid] = version, None
        return known[uid][1]

    def _models(self, kind: Kind) -> list[Resource]:
        models = [self.parsed(kind, body) for body in self.by_age(kind)]
        self._parsed[kind] = {
            u: known for u, known in self._parsed[kind].items() if self[kind].get(u)
        }
        metrics.UNREADABLE.labels(kind.name).set(sum(model is None for model in models))
        return list(filter(None, models))

    async def create(self, kind: Kind, body: Manifest) -> Manifest:
        return self[kind].put(await self.api.create(kind, body))

    async def delete(self, kind: Kind, body: Manifest) -> None:
        metadata, namespace = body["metadata"], body["metadata"].get("namespace", "")
        await self.api.delete(kind, namespace, metadata["name"], metadata["uid"])
        self[kind].drop(body)

    async def set_status(self, kind: Kind, of: Manifest, status: Manifest) -> None:
        self[kind].put(await self.api.set_status(kind, of, status))
        metrics.STATUS_WRITES.labels(kind.name).inc()

    async def patch(self, kind: Kind, of: Manifest, changes: Manifest) -> None:
        self[kind].put(await self.api.patch(kind, of, changes))

    async def annotate_pod(
        self, job: TrainingJob, pod: Manifest, key: str, value: str | None
    ) -> None:
        cache = self.attachments.cache(job) if job.spec.attach else self[kube.PODS]
        cache.put(await self.api.annotate(kube.PODS, pod, key, value))

    async def set_finalizers(self, kind: Kind, of: Manifest, finalizers: list[str]) -> None:
        body = self[kind].put(await self.api.set_finalizers(kind, of, finalizers))
        if "deletionTimestamp" in body["metadata"] and not finalizers:
            self[kind].drop(body)

    async def announce(self, kind: Kind, owner: Metadata, event: Event) -> None:
        """Log the event, and post it as an Event if the API server will have it."""
        now = self.now()
        log.info("%s/%s: %s", owner.namespace or kind.name, owner.name, event.message)
        body = {
            # Named by time, which keeps the Events of one second in order.
            "metadata": {
                "name": f"{owner.name}.{now:%Y%m%d%H%M%S%f}",
                "namespace": owner.namespace or "default",
            },
            "involvedObject": {
                "apiVersion": kind.api_version,
                "kind": kind.name,
                "namespace": owner.namespace,
                "name": owner.name,
                "uid": owner.uid,
            },
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message,
            "source": {"component": "paceline"},
            "count": 1,
            "firstTimestamp": now.isoformat(),
            "lastTimestamp": now.isoformat(),
        }
        try:
            await self.api.create(kube.EVENTS, body)
        except ApiError as error:
            log.warning(
                "%s/%s: an Event was lost: %s", owner.namespace or kind.name, owner.name, error
            )


def _age(body: Manifest) -> tuple[str, str]:
    return body["metadata"]["creationTimestamp"], body["metadata"]["name"]


def _maker(pod: Manifest) -> str:
    """The name of its Job. A helper pod may have been given a job's labels, and has none."""
    owners = pod["metadata"].get("ownerReferences")
    return str(owners[0]["name"]) if owners else ""
