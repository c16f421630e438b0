"""Checks that what a manifest names is in the cluster."""

from collections.abc import AsyncIterator, Sequence

from paceline import kube
from paceline.api import Fabric, StragglerPolicy, TrainingJob
from paceline.api.base import Resource
from paceline.api.spelling import nearest
from paceline.client.access import OWN_LABEL, Access
from paceline.fabric.validation import unknown_nodes, unknown_uplinks, written_problem

_NAMESPACES = kube.Kind("v1", "Namespace", "namespaces")


async def missing_references(
    access: Access, resource: Resource, beside: Sequence[Resource]
) -> AsyncIterator[str]:
    """`beside` are the objects that will be applied with it."""
    if isinstance(resource, TrainingJob):
        stored = map(StragglerPolicy.model_validate, await access.listed(kube.POLICIES))
        given = (each for each in beside if isinstance(each, StragglerPolicy))
        policies = {policy.metadata.name: policy.spec for policy in (*stored, *given)}
        name, namespace = resource.policy, resource.metadata.namespace or access.namespace
        if name not in policies:
            yield f"spec.policy: there is no StragglerPolicy {name}.{nearest(name, policies)}"
        elif namespace and not policies[name].admits(namespace):
            yield f"spec.policy: {name} is not for the namespace {namespace}"
    elif isinstance(resource, StragglerPolicy) and resource.spec.namespaces:
        known = await access.api.names(_NAMESPACES)
        for index, name in enumerate(resource.spec.namespaces):
            if name not in known and not set(name) & set("*?["):
                hint = nearest(name, known)
                yield f"spec.namespaces[{index}]: there is no namespace {name}.{hint}"
    elif isinstance(resource, Fabric):
        for mistake in await _of_fabric(access, resource):
            yield mistake


async def _of_fabric(access: Access, fabric: Fabric) -> list[str]:
    spec, found = fabric.spec, list(unknown_nodes(fabric.spec, await access.api.names(kube.NODES)))
    stored = map(Fabric.model_validate, await access.listed(kube.FABRICS))
    problem = written_problem(spec, [f for f in stored if f.metadata.name != fabric.metadata.name])
    found += [problem.message] if problem and problem.reason == "Overlap" else []
    if any(path.uplink for path in spec.paths):
        interfaces = (await access.overview()).interfaces
        by_mistake: dict[str, list[str]] = {}
        for node in spec.by_name.keys() & interfaces.keys():
            for mistake in unknown_uplinks(spec, interfaces[node]):
                by_mistake.setdefault(mistake, []).append(node)
        found += (f"{mistake} (on {min(nodes)})" for mistake, nodes in by_mistake.items())
    if any(aggregator.pod for aggregator in spec.aggregators):
        namespace = (await access.operator()).namespace
        pods = [
            pod["metadata"]["name"] for pod in await access.listed(kube.PODS, namespace, OWN_LABEL)
        ]
        found += (
            f"spec.aggregators[{index}].pod: there is no pod {each.pod}.{nearest(each.pod, pods)}"
            for index, each in enumerate(spec.aggregators)
            if each.pod and each.pod not in pods
        )
    return found
