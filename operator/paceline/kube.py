"""The one client of the API server, for the operator and the command.

Objects stay plain JSON. The client's typed models cost several times the CPU, and would drop any
pod field that is newer than they are.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import aiohttp
import msgspec
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

from paceline.api import Fabric, NodeRecord, Remediation, StragglerPolicy, TrainingJob
from paceline.api.base import API_VERSION, Manifest

_TIMEOUT_S, _DOWNLOAD_TIMEOUT_S = 20.0, 600.0
_TRIES_IF_THROTTLED, _THROTTLED_PAUSE_S = 3, 1
_PAGE, _MOST_AT_ONCE = 500, 32
# The server ends each watch. One that outlasts this by far has gone deaf.
_WATCH_S = 45
_JSON = "application/json"
_ONLY_METADATA = f"{_JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


@dataclass(frozen=True)
class Kind:
    api_version: str
    name: str
    plural: str

    def path(self, namespace: str = "", name: str = "") -> str:
        root = "/apis" if "/" in self.api_version else "/api"
        scope = f"namespaces/{namespace}" if namespace else ""
        return "/".join(filter(None, (root, self.api_version, scope, self.plural, name)))

    def path_of(self, body: Manifest) -> str:
        return self.path(body["metadata"].get("namespace", ""), body["metadata"]["name"])


TRAINING_JOBS = Kind(API_VERSION, "TrainingJob", TrainingJob.plural)
POLICIES = Kind(API_VERSION, "StragglerPolicy", StragglerPolicy.plural)
REMEDIATIONS = Kind(API_VERSION, "Remediation", Remediation.plural)
FABRICS = Kind(API_VERSION, "Fabric", Fabric.plural)
NODE_RECORDS = Kind(API_VERSION, "NodeRecord", NodeRecord.plural)
JOBS = Kind("batch/v1", "Job", "jobs")
PODS = Kind("v1", "Pod", "pods")
NODES = Kind("v1", "Node", "nodes")
SERVICES = Kind("v1", "Service", "services")
CONFIG_MAPS = Kind("v1", "ConfigMap", "configmaps")
SECRETS = Kind("v1", "Secret", "secrets")
EVENTS = Kind("v1", "Event", "events")
RESOURCE_SLICES = Kind("resource.k8s.io/v1", "ResourceSlice", "resourceslices")
LEASES = Kind("coordination.k8s.io/v1", "Lease", "leases")
TOKEN_REVIEWS = Kind("authentication.k8s.io/v1", "TokenReview", "tokenreviews")
OWN_REVIEWS = Kind("authentication.k8s.io/v1", "SelfSubjectReview", "selfsubjectreviews")
ACCESS_REVIEWS = Kind("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews")
OWN_ACCESS_REVIEWS = Kind(
    "authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews"
)


class ApiError(Exception):
    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message)
        self.status = status
        """None when no answer came."""


class Kube:
    def __init__(self, client: ApiClient, namespace: str = "default") -> None:
        self._client, self._slots = client, asyncio.Semaphore(_MOST_AT_ONCE)
        self.namespace = namespace
        """The context's own."""
        self.may_write: Callable[[], bool] = lambda: True

    @classmethod
    async def connect(cls, context: str | None = None, kubeconfig: str | None = None) -> Self:
        settings = Configuration(connection_pool_maxsize=0)  # watches must not use up a pool
        chosen = context or kubeconfig or os.environ.get("KUBECONFIG")
        if "KUBERNETES_SERVICE_HOST" in os.environ and not chosen:
            config.load_incluster_config(settings)
            return cls(ApiClient(settings))
        loader = await config.load_kube_config(kubeconfig, context, settings)
        namespace = loader.current_context["context"].get("namespace")
        return cls(ApiClient(settings), namespace or "default")

    async def close(self) -> None:
        await self._client.close()

    async def list_all(self, kind: Kind, label_selector: str, namespace: str = "") -> Manifest:
        query = {"labelSelector": label_selector}
        return await self._request("GET", kind.path(namespace), query=query)

    async def each(
        self, kind: Kind, field_selector: str = "", namespace: str = ""
    ) -> AsyncIterator[Manifest]:
        """A page at a time, for a kind that may be too much to hold."""
        query = {"fieldSelector": field_selector, "limit": _PAGE}
        while True:
            page = await self._request("GET", kind.path(namespace), query=query)
            for body in page["items"]:
                yield body
            if not (rest := page["metadata"].get("continue")):
                return
            query["continue"] = rest

    async def watch(
        self, kind: Kind, label_selector: str, namespace: str, version: str
    ) -> AsyncIterator[tuple[Manifest, bool]]:
        """Each change since that version, and whether it is a deletion. It ends in ApiError."""
        query = {"labelSelector": label_selector, "watch": "true", "timeoutSeconds": _WATCH_S}
        while True:
            asked = query | {"resourceVersion": version, "allowWatchBookmarks": "true"}
            with _answered():
                path, timeout_s = kind.path(namespace), _WATCH_S + _TIMEOUT_S
                async with await self._send("GET", path, {}, None, asked, timeout_s) as response:
                    async for line in response.content:
                        event = _parse(line)
                        body = event.get("object", {})
                        if event.get("type", "ERROR") == "ERROR":
                            raise ApiError(body.get("code"), body.get("message", "a broken watch"))
                        version = body["metadata"]["resourceVersion"]
                        if event["type"] != "BOOKMARK":
                            yield body, event["type"] == "DELETED"

    async def names(self, kind: Kind) -> set[str]:
        listing = await self._request("GET", kind.path(), accept=_ONLY_METADATA)
        return {body["metadata"]["name"] for body in listing["items"]}

    async def served(self, api_version: str) -> set[str]:
        """The plurals of a group's kinds."""
        listing = await self.get(Kind(api_version, "", ""), "", "")
        return {kind["name"] for kind in listing["resources"]} if listing else set()

    async def get(self, kind: Kind, namespace: str, name: str) -> Manifest | None:
        try:
            return await self._request("GET", kind.path(namespace, name))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def create(self, kind: Kind, body: Manifest) -> Manifest:
        """Strict, so that a typo in a pod template is an error and not a dropped field."""
        path = kind.path(body.get("metadata", {}).get("namespace", ""))
        body = {"apiVersion": kind.api_version, "kind": kind.name, **body}
        return await self._request("POST", path, body, query={"fieldValidation": "Strict"})

    async def update(self, kind: Kind, body: Manifest) -> Manifest:
        """If the object is still as it was read."""
        body = {"apiVersion": kind.api_version, "kind": kind.name, **body}
        return await self._request("PUT", kind.path_of(body), body)

    def check_may_write(self) -> None:
        if not self.may_write():
            raise ApiError(None, "this operator does not hold the Lease")

    async def delete(self, kind: Kind, namespace: str, name: str, uid: str | None = None) -> None:
        """With a UID, a later namesake is left alone."""
        options = {"propagationPolicy": "Background", "preconditions": {"uid": uid} if uid else {}}
        try:
            await self._request("DELETE", kind.path(namespace, name), options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    async def set_status(self, kind: Kind, of: Manifest, status: Manifest) -> Manifest:
        """Replace the whole status, if the object is still as it was read."""
        return await self._request("PUT", f"{kind.path_of(of)}/status", {**of, "status": status})

    async def patch(self, kind: Kind, of: Manifest, changes: Manifest) -> Manifest:
        return await self._request("PATCH", kind.path_of(of), changes)

    async def set_condition(self, kind: Kind, name: str, condition: Manifest) -> None:
        """On one of Kubernetes' own kinds. Its other conditions stay as they are."""
        headers = {"Accept": _JSON, "Content-Type": "application/strategic-merge-patch+json"}
        patch = {"status": {"conditions": [condition]}}
        await self._exchange("PATCH", f"{kind.path(name=name)}/status", headers, patch)

    async def annotate(self, kind: Kind, of: Manifest, key: str, value: str | None) -> Manifest:
        """None removes it."""
        patch = {"uid": of["metadata"]["uid"], "annotations": {key: value}}
        return await self.patch(kind, of, {"metadata": patch})

    async def set_finalizers(self, kind: Kind, of: Manifest, finalizers: list[str]) -> Manifest:
        """If the object is still as it was read."""
        patch = {"resourceVersion": of["metadata"]["resourceVersion"], "finalizers": finalizers}
        return await self.patch(kind, of, {"metadata": patch})

    async def download(self, path: str, headers: Mapping[str, str]) -> bytes:
        return await self._exchange("GET", path, headers, timeout_s=_DOWNLOAD_TIMEOUT_S)

    async def _request(
        self,
        method: str,
        path: str,
        body: Manifest | None = None,
        query: Manifest | None = None,
        accept: str = _JSON,
    ) -> Manifest:
        content_type = "application/merge-patch+json" if method == "PATCH" else _JSON
        headers = {"Accept": accept, "Content-Type": content_type}
        return _parse(await self._exchange(method, path, headers, body, query))

    async def _exchange(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: Manifest | None = None,
        query: Manifest | None = None,
        timeout_s: float = _TIMEOUT_S,
    ) -> bytes:
        async def attempt() -> bytes:
            # A review stores nothing, and reports must still be taken while the Lease lapses.
            if method != "GET" and path != TOKEN_REVIEWS.path():
                self.check_may_write()
            with _answered():
                return await (
                    await self._send(method, path, headers, body, query, timeout_s)
                ).read()

        async with self._slots:
            for _ in range(_TRIES_IF_THROTTLED - 1):
                try:
                    return await attempt()
                except ApiError as error:
                    if error.status != 429:  # after which the server has done nothing
                        raise
                await asyncio.sleep(_THROTTLED_PAUSE_S)
            return await attempt()

    async def _send(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: Manifest | None,
        query: Manifest | None,
        timeout_s: float,
    ) -> aiohttp.ClientResponse:
        # The body is kept out of this, which would copy it field by field.
        _, url, all_headers, *_ = await self._client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params=dict(headers),
            auth_settings=["BearerToken"],
        )
        sent = await self._client.call_api(method, url, all_headers, body, None, timeout_s)
        response: aiohttp.ClientResponse = sent.response
        if response.status >= 400:
            message = _parse(await response.read()).get("message", f"HTTP {response.status}")
            raise ApiError(response.status, message)
        return response


@contextlib.contextmanager
def _answered() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, TimeoutError) as error:
        why = str(error) or type(error).__name__
        raise ApiError(None, f"no answer from the API server: {why}") from error


def _parse(data: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except msgspec.DecodeError:
        return {"message": data.decode(errors="replace").strip()}
