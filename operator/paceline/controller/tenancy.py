"""Which jobs run across which Fabric."""

import re
from collections.abc import Iterator, Sequence

from paceline.api.base import Manifest
from paceline.api.fabric import Fabric
from paceline.api.job import TrainingJob
from paceline.api.policy import RemedyName
from paceline.controller.cluster import Cluster
from paceline.fabric.tenants import Tenant
from paceline.remedies.base import Placement
from paceline.remedies.reweight_paths import immovable
from paceline.workload.pods import phase, rank_order

# As the device plugins of NVIDIA, Intel, AWS and Azure name their resources.
_RDMA_RESOURCES = "rdma", "roce", "infiniband", "hostdev", "mlnx", "efa"


def placement_of(cluster: Cluster, job: TrainingJob, fabrics: Sequence[Fabric]) -> Placement | None:
    """In the eldest Fabric that has two of the nodes on which it runs."""
    pods = [] if job.status.phase.ended or not fabrics else _running_pods(cluster, job)
    nodes = dict.fromkeys(pod["spec"]["nodeName"] for pod in pods)
    for fabric in fabrics:
        named = fabric.spec.by_name
        if len(inside := tuple(node for node in nodes if node in named)) > 1:
            name = f"{job.metadata.namespace}/{job.metadata.name}"
            return Placement(fabric, name, inside, _uses_rdma(pods[0]))
    return None


def tenants_of(cluster: Cluster, fabric: Fabric) -> Iterator[Tenant]:
    for job in cluster.training_jobs():
        if placement := placement_of(cluster, job, [fabric]):
            policy = cluster.policy_of(job)
            own = [
                (remediation, finding.identity)
                for remediation in cluster.remediations_of(job)
                if remediation.spec.remedy is RemedyName.REWEIGHT_PATHS
                for finding in remediation.spec.proposal.findings
            ]
            yield Tenant(
                name=placement.job,
                nodes=placement.nodes,
                mode=policy.remedies.mode(RemedyName.REWEIGHT_PATHS) if policy else None,
                movable=not immovable(placement),
                consents={cause for remediation, cause in own if remediation.phase.in_force},
                vetoes={cause for remediation, cause in own if remediation.ruled_out},
            )


def _running_pods(cluster: Cluster, job: TrainingJob) -> list[Manifest]:
    return sorted((pod for pod in cluster.pods_of(job) if phase(pod) == "Running"), key=rank_order)


def _uses_rdma(pod: Manifest) -> bool:
    containers = pod["spec"]["containers"]
    resources = (name for c in containers for name in c.get("resources", {}).get("limits", ()))
    devices = (mount["mountPath"] for c in containers for mount in c.get("volumeMounts", ()))
    return any(device.startswith("/dev/infiniband") for device in devices) or any(
        word.startswith(_RDMA_RESOURCES)
        for name in resources
        for word in re.split(r"[^a-z]+", name.lower())
    )
