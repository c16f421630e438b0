"""What the operator knows of the cluster, and the writes that keep that knowledge current."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypeVar, cast

from paceline import kube
from paceline.api.base import API_VERSION, JOB_UID_LABEL, Event, Manifest, Resource
from paceline.api.fabric import Fabric
from paceline.api.job import TrainingJob
from paceline.api.policy import StragglerPolicy, StragglerPolicySpec
from paceline.api.remediation import Remediation
from paceline.controller import metrics
from paceline.controller.attachments import Attachments
from paceline.controller.cache import Cache
from paceline.kube import ApiError, Kind, Kube
from paceline.workload.attached import members
from paceline.workload.render import attempt_name

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Resource)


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
    kube.REMEDIATIONS: JOB_UID_LABEL,
    kube.JOBS: JOB_UID_LABEL,
    kube.PODS: JOB_UID_LABEL,
    kube.TRAINING_JOBS: "",
}


class Cluster:
    def __init__(self, api: Kube, scope: Scope) -> None:
        self.api, self.scope, self.attachments = api, scope, Attachments(api)
        self._caches = {kind: Cache() for kind in _KINDS}
        self._parsed: dict[Kind, dict[tuple[str, str], Resource]] = {}

    def __getitem__(self, kind: Kind) -> Cache:
        return self._caches[kind]

    async def list_everything(self) -> None:
        for kind, selector in self.scope.watched.items():
            everywhere = kind in (kube.POLICIES, kube.FABRICS) or not self.scope.namespaces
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
        policies = self._models(kube.POLICIES, StragglerPolicy)
        return next((policy.spec for policy in policies if policy.metadata.name == name), None)

    def policy_of(self, job: TrainingJob) -> StragglerPolicySpec | None:
        """None if it is missing, or forbidden to the job's namespace."""
        policy = self.policy(job.policy)
        return policy if policy and policy.admits(job.metadata.namespace) else None

    def remediations_of(self, job: TrainingJob) -> list[Remediation]:
        """The oldest first."""
        own = map(Remediation.model_validate, self[kube.REMEDIATIONS].of_job(job.metadata))
        return sorted(own, key=lambda remediation: remediation.number)

    def fabrics(self) -> list[Fabric]:
        """The eldest first."""
        return self._models(kube.FABRICS, Fabric)

    def training_jobs(self) -> list[TrainingJob]:
        return self._models(kube.TRAINING_JOBS, TrainingJob)

    def remediations(self) -> list[Remediation]:
        return self._models(kube.REMEDIATIONS, Remediation)

    def _models(self, kind: Kind, model: type[R]) -> list[R]:
        """By age. Each version of an object is parsed once."""
        known, parsed = self._parsed.get(kind, {}), {}
        for body in sorted(self[kind].all(), key=_age):
            version = body["metadata"]["uid"], body["metadata"]["resourceVersion"]
            parsed[version] = known.get(version) or model.model_validate(body)
        self._parsed[kind] = parsed
        return cast("list[R]", list(parsed.values()))

    async def create(self, kind: Kind, body: Manifest) -> Manifest:
        return self[kind].put(await self.api.create(kind, body))

    async def delete(self, kind: Kind, body: Manifest) -> None:
        metadata = body["metadata"]
        await self.api.delete(kind, metadata["namespace"], metadata["name"], metadata["uid"])
        self[kind].drop(metadata["uid"])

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
            self[kind].drop(body["metadata"]["uid"])

    async def announce(self, about: Resource, event: Event) -> None:
        """Log the event, and post it as an Event if the API server will have it."""
        owner, kind, now = about.metadata, type(about).__name__, datetime.now(UTC)
        log.info("%s/%s: %s", owner.namespace or kind, owner.name, event.message)
        body = {
            # Named by time, which keeps the Events of one second in order.
            "metadata": {
                "name": f"{owner.name}.{now:%Y%m%d%H%M%S%f}",
                "namespace": owner.namespace or "default",
            },
            "involvedObject": {
                "apiVersion": API_VERSION,
                "kind": kind,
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
            log.warning("%s/%s: an Event was lost: %s", owner.namespace or kind, owner.name, error)


def _age(body: Manifest) -> tuple[str, str]:
    return body["metadata"]["creationTimestamp"], body["metadata"]["name"]


def _maker(pod: Manifest) -> str:
    """The name of its Job. A helper pod may have been given a job's labels, and has none."""
    owners = pod["metadata"].get("ownerReferences")
    return str(owners[0]["name"]) if owners else ""
