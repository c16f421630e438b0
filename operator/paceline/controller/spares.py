"""Counts the nodes on which one more of a job's pods could start now.

It goes by readiness, selectors, taints, requests and claimed devices. Only the scheduler knows the
rest, and so an evacuation has a time-out for the start.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from kubernetes.utils import parse_quantity

from paceline import kube
from paceline.api.base import Manifest
from paceline.kube import Kube

_UNENDED = "status.phase!=Succeeded,status.phase!=Failed,spec.nodeName!="
_HOSTNAME, _KUEUES_WORKLOAD = "kubernetes.io/hostname", "kueue.x-k8s.io/workload"

Resources = dict[str, float]


class _Node(NamedTuple):
    body: Manifest
    taken: Resources
    has_claimants: bool
    """Whether a pod on it has claimed devices."""


class Spares:
    def __init__(self, api: Kube, namespaces: Sequence[str]) -> None:
        self._api, self._namespaces, self._listing = api, namespaces, asyncio.Lock()
        self._listed_at: datetime | None = None
        self._nodes: list[_Node] = []
        self._devices: dict[str, Counter[str]] | None = None
        """By node, then by driver. They are listed only for a job with claims."""

    async def count(self, pods: Sequence[Manifest], max_age: timedelta, now: datetime) -> int:
        """For the job that has these pods."""
        pod = _as_submitted(pods[0])
        async with self._listing:
            if not self._listed_at or now - self._listed_at >= max_age:
                self._nodes, self._listed_at, self._devices = await self._list_nodes(), now, None
            if pod.get("resourceClaims") and self._devices is None:
                self._devices = await self._list_devices()
        own = {each["spec"].get("nodeName") for each in pods}
        return sum(
            node.body["metadata"]["name"] not in own
            and fits(pod, node.body, node.taken)
            and self._has_devices(pod, node)
            for node in self._nodes
        )

    def _has_devices(self, pod: Manifest, node: _Node) -> bool:
        """Only the scheduler can evaluate a claim. So the node must be unclaimed, and have as many
        devices of each driver as the pod's own node.
        """
        if not pod.get("resourceClaims"):
            return True
        devices = self._devices or {}
        needed = devices.get(pod.get("nodeName", ""))
        present = devices.get(node.body["metadata"]["name"], Counter())
        return needed is not None and needed <= present and not node.has_claimants

    async def _list_nodes(self) -> list[_Node]:
        taken, claimed = defaultdict[str, Resources](dict), set[str]()
        for namespace in self._namespaces or [""]:
            async for pod in self._api.each(kube.PODS, _UNENDED, namespace):
                node = pod["spec"]["nodeName"]
                taken[node] = _total([taken[node], requests(pod["spec"])])
                if pod["spec"].get("resourceClaims"):
                    claimed.add(node)
        return [
            _Node(_outline(node), taken[name := node["metadata"]["name"]], name in claimed)
            async for node in self._api.each(kube.NODES)
        ]

    async def _list_devices(self) -> dict[str, Counter[str]]:
        devices = defaultdict[str, Counter[str]](Counter)
        try:
            async for each in self._api.each(kube.RESOURCE_SLICES):
                if node := each["spec"].get("nodeName"):
                    devices[node][each["spec"]["driver"]] += len(each["spec"].get("devices", ()))
        except kube.ApiError as error:
            if error.status != 404:  # before Kubernetes 1.34, where no node is then sure to do
                raise
        return dict(devices)


def _as_submitted(pod: Manifest) -> Manifest:
    """Its spec, without the pin to one node that Kueue's topology-aware scheduling adds."""
    spec: Manifest = pod["spec"]
    if _KUEUES_WORKLOAD not in pod["metadata"].get("annotations", {}):
        return spec
    selector = spec.get("nodeSelector", {})
    return spec | {"nodeSelector": {k: v for k, v in selector.items() if k != _HOSTNAME}}


def fits(pod: Manifest, node: Manifest, taken: Mapping[str, float]) -> bool:
    labels, status = node["metadata"].get("labels", {}), node["status"]
    ready = any((c["type"], c["status"]) == ("Ready", "True") for c in status.get("conditions", ()))
    taints = (t for t in node["spec"].get("taints", ()) if t["effect"] != "PreferNoSchedule")
    affinity = pod.get("affinity", {}).get("nodeAffinity", {})
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    return (
        ready
        and not node["spec"].get("unschedulable")
        and pod.get("nodeSelector", {}).items() <= labels.items()
        and (not required or any(_selects(term, node) for term in required["nodeSelectorTerms"]))
        and all(any(_tolerates(t, taint) for t in pod.get("tolerations", ())) for taint in taints)
        and all(
            taken.get(name, 0) + amount <= _quantity(status["allocatable"].get(name, "0")) + 1e-9
            for name, amount in requests(pod).items()
        )
    )


def requests(pod: Manifest) -> Resources:
    def of(container: Manifest) -> Resources:
        asked = container.get("resources", {}).get("requests", {})
        return {name: _quantity(amount) for name, amount in asked.items()}

    first = pod.get("initContainers", [])
    sidecars = [container for container in first if container.get("restartPolicy") == "Always"]
    peaks = [_total(map(of, pod["containers"] + sidecars)), *map(of, first), of(pod)]
    names = {name for peak in peaks for name in peak}
    return {"pods": 1, **{name: max(peak.get(name, 0) for peak in peaks) for name in names}}


def _total(parts: Iterable[Resources]) -> Resources:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)


def _outline(node: Manifest) -> Manifest:
    return {
        "metadata": {key: node["metadata"].get(key, {}) for key in ("name", "labels")},
        "spec": node["spec"],
        "status": {key: node["status"].get(key, {}) for key in ("conditions", "allocatable")},
    }


def _selects(term: Manifest, node: Manifest) -> bool:
    labels, fields = node["metadata"].get("labels", {}), {"metadata.name": node["metadata"]["name"]}
    tests = [(test, labels) for test in term.get("matchExpressions", ())]
    tests += [(test, fields) for test in term.get("matchFields", ())]
    return bool(tests) and all(_holds(test, facts.get(test["key"])) for test, facts in tests)


def _holds(test: Manifest, value: str | None) -> bool:
    match test["operator"]:
        case "In":
            return value in test["values"]
        case "NotIn":
            return value not in test["values"]
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case operator if value and value.isdecimal():
            bound = int(test["values"][0])
            return int(value) > bound if operator == "Gt" else int(value) < bound
    return False


def _tolerates(toleration: Manifest, taint: Manifest) -> bool:
    any_value = toleration.get("operator") == "Exists"
    return (
        toleration.get("effect", taint["effect"]) == taint["effect"]
        and toleration.get("key", taint["key"]) == taint["key"]
        and (any_value or toleration.get("value", "") == taint.get("value", ""))
    )


def _quantity(text: str) -> float:
    return float(parse_quantity(text))
