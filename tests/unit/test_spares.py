"""Which nodes could take one more of a job's pods."""

import asyncio
from datetime import timedelta

import pytest

from builders import NOW
from paceline.controller.spares import Spares, fits
from paceline.kube import ApiError

GPU_TAINT = {"key": "gpu", "effect": "NoSchedule"}
ELSEWHERE = {"matchExpressions": [{"key": "zone", "operator": "NotIn", "values": ["a"]}]}
REQUIRED = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [ELSEWHERE]}}


@pytest.mark.parametrize(
    ("pod", "node", "taken", "spare"),
    [
        ({}, {}, {"memory": 2**30}, True),
        ({}, {}, {"nvidia.com/gpu": 1}, False),
        ({}, {}, {"memory": 2**30 + 1}, False),
        ({}, {"unschedulable": True}, {}, False),
        ({}, {"taints": [GPU_TAINT]}, {}, False),
        ({"tolerations": [{"operator": "Exists"}]}, {"taints": [GPU_TAINT]}, {}, True),
        ({"nodeSelector": {"zone": "b"}}, {}, {}, False),
        ({"affinity": {"nodeAffinity": REQUIRED}}, {}, {}, False),
    ],
)
def test_a_node_is_spare_if_the_pod_could_start_on_it(pod, node, taken, spare):
    asked = {"resources": {"requests": {"nvidia.com/gpu": "8", "memory": "1Gi", "cpu": "500m"}}}
    status = {
        "conditions": [{"type": "Ready", "status": "True"}],
        "allocatable": {"nvidia.com/gpu": "8", "memory": "2097152Ki", "cpu": "1", "pods": "110"},
    }
    body = {"metadata": {"name": "n", "labels": {"zone": "a"}}, "spec": node, "status": status}

    assert fits({"containers": [asked]} | pod, body, taken) == spare


class Listings:
    """An API server that knows only these kinds."""

    def __init__(self, **by_plural):
        self._by_plural = by_plural

    async def each(self, kind, *_):
        if kind.plural not in self._by_plural:
            raise ApiError(404, "the server could not find the requested resource")
        for body in self._by_plural[kind.plural]:
            yield body


def ready_node(name):
    status = {"conditions": [{"type": "Ready", "status": "True"}], "allocatable": {"pods": "110"}}
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
    return {"metadata": metadata, "spec": {}, "status": status}


def pod_on(node, annotations=None, **spec):
    spec |= {"nodeName": node, "containers": [{"name": "trainer"}]}
    return {"metadata": {"annotations": annotations or {}}, "spec": spec}


def gpus_on(node, count):
    devices = [{"name": f"gpu-{number}"} for number in range(count)]
    return {"spec": {"driver": "gpu.nvidia.com", "nodeName": node, "devices": devices}}


def spares_for(pod, others=(), **listed):
    api = Listings(pods=[pod, *others], nodes=[ready_node("own"), ready_node("other")], **listed)
    return asyncio.run(Spares(api, []).count([pod], timedelta(0), NOW))


CLAIMS = [{"name": "gpus", "resourceClaimTemplateName": "gpus"}]


@pytest.mark.parametrize(
    ("slices", "is_claimed", "spares"),
    [([8], False, 1), ([4, 4], False, 1), ([], False, 0), ([7], False, 0), ([8], True, 0)],
)
def test_a_spare_for_a_claim_has_as_many_devices_and_all_free(slices, is_claimed, spares):
    devices = [gpus_on("own", 8), *(gpus_on("other", count) for count in slices)]
    others = [pod_on("other", resourceClaims=CLAIMS if is_claimed else [])]
    claimant = pod_on("own", resourceClaims=CLAIMS)

    assert spares_for(claimant, others, resourceslices=devices) == spares


def test_where_devices_cannot_be_listed_only_a_job_without_claims_has_a_spare():
    assert spares_for(pod_on("own", resourceClaims=CLAIMS)) == 0
    assert spares_for(pod_on("own")) == 1


@pytest.mark.parametrize(
    ("annotations", "spares"), [({"kueue.x-k8s.io/workload": "w"}, 1), ({}, 0)]
)
def test_kueues_pin_to_a_node_binds_no_later_attempt_and_the_users_does(annotations, spares):
    pinned = pod_on("own", annotations, nodeSelector={"kubernetes.io/hostname": "own"})

    assert spares_for(pinned) == spares
