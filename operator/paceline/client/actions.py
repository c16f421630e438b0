"""What a user tells the operator to do. Each order is one field or annotation."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from paceline import kube
from paceline.api import fleet
from paceline.api.base import Manifest
from paceline.api.job import (
    PAUSED_ANNOTATION,
    PAUSED_BY_ANNOTATION,
    PAUSED_REASON_ANNOTATION,
    RELEARN_ANNOTATION,
    REVERT_ANNOTATION,
    TrainingJob,
)
from paceline.api.pause import Pause
from paceline.api.remediation import JUST_PLANNED, Remediation, RemediationPhase
from paceline.client.access import Access, ClientError
from paceline.kube import ApiError

_ANSWER_PATIENCE_S, _POLL_S = 8.0, 0.25
_UNANSWERED = None, JUST_PLANNED, "AwaitingApproval"
_NOT_AGAIN = "It is not proposed again for this cause."
_STAYS = "Nothing new starts. Remedies in force stay, until their cause ends or you revert them."


@dataclass(frozen=True)
class Done:
    lines: Sequence[str]
    changed: Manifest
    """The object that holds the order."""


async def approve(access: Access, name: str, which: str | None) -> Done:
    proposed = await _the_proposal(access, name, which)
    if proposed.reason == "Observing":
        raise ClientError(
            f"{proposed.metadata.name} is only observed, so approval would do nothing. "
            f"Set the policy's mode for {proposed.spec.remedy} to Approve or Auto"
        )
    changed = await _decide(access, proposed, "approved")
    answer = await _answer(access, proposed, lambda r: r.reason not in _UNANSWERED)
    return Done([f"Approved {_title(proposed)}", answer], changed)


async def reject(access: Access, name: str, which: str | None) -> Done:
    proposed = await _the_proposal(access, name, which)
    changed = await _decide(access, proposed, "rejected")
    answer = await _answer(access, proposed, lambda r: r.phase.ended)
    return Done([f"Rejected {_title(proposed)}", f"{answer} {_NOT_AGAIN}"], changed)


async def revert(access: Access, name: str, which: str | None) -> Done:
    job, named = await _named(access, name, which)
    if not (in_force := [r for r in named if r.phase.in_force]):
        raise ClientError(f"{_state(job, named, which)}, so there is nothing to revert")
    names = ",".join(dict.fromkeys([*job.reverts[-8:], *(r.metadata.name for r in in_force)]))
    changed = await _annotate(access, job, REVERT_ANNOTATION, names)
    lines = [
        f"{r.metadata.name} ({r.spec.remedy}): {await _answer(access, r, lambda r: r.phase.ended)}"
        for r in in_force
    ]
    return Done([*lines, _NOT_AGAIN], changed)


async def pause(access: Access, name: str, reason: str | None, length: timedelta | None) -> Done:
    job, order = await access.job(name), await _pause(access, reason, length)
    changed = await _set_pause(access, job, order)
    said = f"Paceline is paused for {job.metadata.name}{order.details}. The job trains on."
    return Done([said, _STAYS], changed)


async def resume(access: Access, name: str) -> Done:
    job = await access.job(name)
    changed = await _set_pause(access, job, None)
    said = f"Resumed Paceline for {name}." if job.paused else f"{name} was not paused."
    try:
        return Done([said, *fleet_holds(await access.brakes())], changed)
    except (ApiError, ClientError):
        return Done([said], changed)


async def relearn(access: Access, name: str) -> Done:
    job = await access.job(name)
    changed = await _annotate(access, job, RELEARN_ANNOTATION, datetime.now(UTC).isoformat())
    lines = [
        f"{job.metadata.name} will take its next steps as healthy.",
        "Its findings are closed, and a pipeline returns to its own plan.",
    ]
    return Done(lines, changed)


async def pause_all(access: Access, reason: str | None, length: timedelta | None) -> Done:
    order = await _pause(access, reason, length)
    data = {fleet.PAUSED: order.value, fleet.PAUSED_BY: order.by, fleet.PAUSED_REASON: order.reason}
    said = f"Paceline is paused for all jobs{order.details}. They train on."
    return Done([said, _STAYS], await _set_brakes(access, data))


async def release_brakes(access: Access, *, unpause: bool, close_breaker: bool) -> Done:
    releases = {
        fleet.PAUSED: unpause and "Ended the pause of all jobs. A job's own pause stays.",
        fleet.BREAKER: close_breaker and "Closed the breaker. Only new trouble opens it again.",
    }
    said = {key: line for key, line in releases.items() if line}
    notes = (fleet.PAUSED_BY, fleet.PAUSED_REASON) if unpause else ()
    changed = await _set_brakes(access, dict.fromkeys([*said, *notes]))
    left = fleet.FleetBrakes.from_data(changed.get("data") or {})
    return Done([*said.values(), *fleet_holds(left)], changed)


def fleet_holds(brakes: fleet.FleetBrakes) -> list[str]:
    paused = [
        f"All jobs are paused{(brakes.pause or Pause()).details}. "
        "To end that: paceline resume --all"
    ]
    breaker = [f"The breaker is open: {brakes.breaker}. To close it: paceline resume --breaker"]
    return paused * brakes.paused + breaker * bool(brakes.breaker)


async def _named(
    access: Access, name: str, which: str | None
) -> tuple[TrainingJob, list[Remediation]]:
    """`which` may be `demo-r2`, `r2`, `r-2` or `2`, and may stand in place of the job's name."""
    try:
        job = await access.job(name)
    except ClientError as error:
        owner, _, number = name.rpartition("/")[2].rpartition("-r")
        if which or not (owner and number.isdecimal()):
            raise
        try:
            job, which = await access.job(owner), number
        except ClientError:
            raise error from None
    remediations = await access.remediations(job)
    if which is None:
        return job, remediations
    number = which.removeprefix(f"{job.metadata.name}-").lstrip("r-")
    if named := [r for r in remediations if str(r.number) == number]:
        return job, named
    known = ", ".join(r.metadata.name for r in remediations[-5:]) or "none"
    raise ClientError(f"{job.metadata.name} has no Remediation {which}. Its latest: {known}")


async def _the_proposal(access: Access, name: str, which: str | None) -> Remediation:
    job, named = await _named(access, name, which)
    match [r for r in named if r.phase is RemediationPhase.PROPOSED]:
        case [proposed]:
            return proposed
        case []:
            undo = ". `paceline revert` undoes a remedy" * any(r.phase.in_force for r in named)
            raise ClientError(f"no proposal is waiting: {_state(job, named, which)}{undo}")
        case several:
            listing = "".join(f"\n  {_title(proposed)}" for proposed in several)
            raise ClientError(f"name one of these, after the job:{listing}")


async def _decide(access: Access, proposed: Remediation, field: str) -> Manifest:
    patch = {"metadata": {"uid": proposed.metadata.uid}, "spec": {field: True}}
    try:
        return await access.api.patch(kube.REMEDIATIONS, proposed.to_manifest(), patch)
    except ApiError as error:
        if error.status == 403:
            raise ClientError(f"that takes the role paceline-approver: {error}") from None
        raise


async def _annotate(access: Access, job: TrainingJob, key: str, value: str | None) -> Manifest:
    return await access.api.annotate(kube.TRAINING_JOBS, job.to_manifest(), key, value)


async def _pause(access: Access, reason: str | None, length: timedelta | None) -> Pause:
    user = (await access.api.create(kube.OWN_REVIEWS, {}))["status"]["userInfo"]["username"]
    return Pause(by=user, reason=reason, until=datetime.now(UTC) + length if length else None)


async def _set_pause(access: Access, job: TrainingJob, order: Pause | None) -> Manifest:
    annotations = {
        PAUSED_ANNOTATION: order and order.value,
        PAUSED_BY_ANNOTATION: order and order.by,
        PAUSED_REASON_ANNOTATION: order and order.reason,
    }
    patch = {"metadata": {"uid": job.metadata.uid, "annotations": annotations}}
    return await access.api.patch(kube.TRAINING_JOBS, job.to_manifest(), patch)


async def _set_brakes(access: Access, data: dict[str, str | None]) -> Manifest:
    body = await access.brakes_config_map()
    return await access.api.patch(kube.CONFIG_MAPS, body, {"data": data})


async def _answer(access: Access, asked: Remediation, taken: Callable[[Remediation], bool]) -> str:
    """What the operator makes of the order."""
    give_up_at, metadata = time.monotonic() + _ANSWER_PATIENCE_S, asked.metadata
    while time.monotonic() < give_up_at:
        body = await access.api.get(kube.REMEDIATIONS, metadata.namespace, metadata.name)
        if body and taken(now := Remediation.model_validate(body)) and now.status:
            return now.status.message
        await asyncio.sleep(_POLL_S)
    return "The order is stored, and the operator has yet to act on it."


def _title(remediation: Remediation) -> str:
    return f"{remediation.metadata.name}: {remediation.spec.proposal.summary}."


def _state(job: TrainingJob, named: Sequence[Remediation], which: str | None) -> str:
    if not named:
        return f"{job.metadata.name} has had no remedy"
    return f"{named[-1].metadata.name}{'' if which else ', the latest,'} is {named[-1].phase}"
