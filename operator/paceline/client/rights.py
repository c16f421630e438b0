"""Asks the API server who may do what."""

from paceline import kube
from paceline.api.base import Manifest
from paceline.client.access import Operator
from paceline.kube import Kind, Kube

_OPERATOR_NEEDS = (
    ("list watch delete", kube.TRAINING_JOBS, ""),
    ("update", kube.TRAINING_JOBS, "status"),
    ("list watch", kube.POLICIES, ""),
    ("list watch create delete", kube.REMEDIATIONS, ""),
    ("update", kube.REMEDIATIONS, "status"),
    ("list watch patch", kube.FABRICS, ""),
    ("update", kube.FABRICS, "status"),
    ("get list watch create patch delete", kube.JOBS, ""),
    ("get create delete", kube.SERVICES, ""),
    ("list watch patch", kube.PODS, ""),
    ("list", kube.NODES, ""),
    ("list watch create delete", kube.NODE_RECORDS, ""),
    ("update", kube.NODE_RECORDS, "status"),
    ("list create", kube.EVENTS, ""),
    ("create", kube.TOKEN_REVIEWS, ""),
)
_USER_ROLES = (
    ("viewer", "view jobs", "list", kube.TRAINING_JOBS),
    ("editor", "pause, revert or record a job", "patch", kube.TRAINING_JOBS),
    ("approver", "approve or reject", "patch", kube.REMEDIATIONS),
)


async def operator_lacks(
    api: Kube, operator: Operator, namespace: str, *, fabrics: bool
) -> list[str]:
    """For the jobs of one namespace, since it may have been given only some."""
    account = f"system:serviceaccount:{operator.namespace}:{operator.name}"
    return [
        f"{verb} {kind.plural}{'/' * bool(part)}{part}"
        for verbs, kind, part in _OPERATOR_NEEDS
        if fabrics or kind is not kube.FABRICS
        for verb in verbs.split()
        if not await _allowed(
            api, verb, kind, {"subresource": part, "namespace": namespace}, account
        )
    ]


async def user_lacks(api: Kube, namespace: str) -> dict[str, str]:
    """What they may not do, by the role that allows it."""
    return {
        role: action
        for role, action, verb, kind in _USER_ROLES
        if not await _allowed(api, verb, kind, {"namespace": namespace})
    }


async def _allowed(api: Kube, verb: str, kind: Kind, more: Manifest, user: str = "") -> bool:
    group = kind.api_version.rpartition("/")[0]
    spec: Manifest = {"resourceAttributes": {"verb": verb, "group": group, "resource": kind.plural}}
    spec["resourceAttributes"] |= more
    review = kube.ACCESS_REVIEWS if user else kube.OWN_ACCESS_REVIEWS
    answer = await api.create(review, {"spec": spec | ({"user": user} if user else {})})
    return bool(answer["status"]["allowed"])
