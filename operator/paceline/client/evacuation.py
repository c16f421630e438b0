"""`paceline evacuate`: starts an evacuation by hand."""

import asyncio
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from paceline import kube
from paceline.api.base import JOB_UID_LABEL
from paceline.api.job import EVACUATE_ANNOTATION, JobPhase, TrainingJob
from paceline.api.policy import RemedyName
from paceline.api.remediation import Remediation, RemediationPhase
from paceline.api.spelling import nearest
from paceline.client.access import Access, ClientError
from paceline.client.actions import Done, approve
from paceline.remedies.evacuate import NO_SPARE_NODE, Request

_PATIENCE_S, _POLL_S = 20.0, 0.25


async def evacuate(access: Access, name: str, nodes: Sequence[str]) -> Done:
    """The order stands in for the wait until a fault has cost a restart. Modes and brakes hold."""
    job = await access.job(name)
    await _check(access, job, nodes)
    under_way = (r for r in await access.remediations(job) if r.spec.proposal.evacuation)
    chosen = next((r for r in under_way if r.phase.on_trial or _is_proposed(r)), None)
    if chosen and not (_is_proposed(chosen) and set(nodes) <= set(_nodes(chosen))):
        raise ClientError(
            f"{chosen.metadata.name} is already {chosen.phase}, to leave "
            f"{' and '.join(_nodes(chosen))}. Let it end, or reject or revert it"
        )
    chosen = chosen or await _ask(
        access, job, Request(tuple(sorted(set(nodes))), datetime.now(UTC))
    )
    if chosen.reason == "AwaitingApproval":
        return await approve(access, job.metadata.name, chosen.metadata.name)
    assert chosen.status, "the policy has judged it"
    plan = f"{chosen.metadata.name}: {chosen.spec.proposal.summary}."
    return Done([plan, chosen.status.message], chosen.to_manifest())


async def _check(access: Access, job: TrainingJob, nodes: Sequence[str]) -> None:
    name, availability = job.metadata.name, job.status.availability(RemedyName.EVACUATE)
    if job.status.phase is not JobPhase.RUNNING:
        raise ClientError(f"{name} is {job.status.phase}, and only a running job can be evacuated")
    if availability and not availability.available:
        raise ClientError(f"{name} cannot be evacuated, since {availability.reason}")
    label = f"{JOB_UID_LABEL}={job.metadata.uid}"
    pods = await access.listed(kube.PODS, job.metadata.namespace, label)
    used = {pod["spec"].get("nodeName", "") for pod in pods}
    if unknown := [node for node in nodes if node not in used]:
        raise ClientError(f"{name} does not run on {unknown[0]}.{nearest(unknown[0], used)}")


async def _ask(access: Access, job: TrainingJob, request: Request) -> Remediation:
    """The request is taken back in the end, so that it cannot start a restart when nobody looks."""
    api, body, give_up_at = access.api, job.to_manifest(), time.monotonic() + _PATIENCE_S
    await api.annotate(kube.TRAINING_JOBS, body, EVACUATE_ANNOTATION, request.text)
    try:
        while time.monotonic() < give_up_at:
            for each in await access.remediations(job):
                plan = each.spec.proposal.evacuation
                if plan and plan.request == request.text and not each.unjudged:
                    return each
            await asyncio.sleep(_POLL_S)
        said = (await access.job(job.metadata.name)).status.availability(RemedyName.EVACUATE)
    finally:
        await api.annotate(kube.TRAINING_JOBS, body, EVACUATE_ANNOTATION, None)
    why = said.reason if said and said.reason else "the operator has not answered"
    advice = ". Free one, and try again" * (NO_SPARE_NODE in why)
    raise ClientError(f"{job.metadata.name} is not evacuated: {why}{advice}")


def _is_proposed(remediation: Remediation) -> bool:
    return remediation.phase is RemediationPhase.PROPOSED and not remediation.unjudged


def _nodes(remediation: Remediation) -> tuple[str, ...]:
    plan = remediation.spec.proposal.evacuation
    return plan.nodes if plan else ()
