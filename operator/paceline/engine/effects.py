"""Works out what a job's ranks must be told, so that they run what the remediations call for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from paceline.api.job import TrainingJob
from paceline.api.remediation import Remediation
from paceline.policy.inputs import JobInputs
from paceline.policy.probing import due_probe
from paceline.remedies import effects_of
from paceline.telemetry.steps import Step
from paceline.telemetry.store import Telemetry
from paceline.wire.directive import INSTRUCTIONS, Directive, DirectiveError


def next_directive(
    job: TrainingJob,
    remediations: Sequence[Remediation],
    proposed: Remediation | None,
    telemetry: Telemetry,
    inputs: JobInputs,
    now: datetime,
) -> str | None:
    """The directive to publish, or None if the published one will do.

    It is decided by what the ranks are seen to run. So a lost or overwritten annotation is
    mended when it matters, and no counter has to be kept anywhere else.
    """
    if proposed or any(remediation.unjudged for remediation in remediations):
        return None  # it may take over from the plan in force, with no step unaided between

    latest = telemetry.window.steps[-1] if telemetry.window else None
    current = _own_directive(job, inputs.published)
    fields: dict[str, Any] = {}
    owners: dict[str, str] = {}
    for remediation in sorted(remediations, key=lambda each: each.number):
        own = effects_of(remediation, partial(inputs.ticket, job)).instructions
        if not (latest and own.keys() - set(latest.capabilities)):
            fields |= own
            given = (name for name in INSTRUCTIONS if own.get(name))
            owners |= dict.fromkeys(given, remediation.metadata.name)
    fields |= _attribution(owners, latest, current)
    if latest and (probe := due_probe(job, remediations, latest, inputs, now)):
        fields["probe"] = probe

    in_force = latest.directive.generation if latest else 0
    unheard = current if current and current.generation > in_force else None
    generation = max(in_force, current.generation if current else 0) + 1
    wanted = _directive(job, generation, **fields)
    if unheard and replace(unheard, generation=generation) == wanted:
        return None
    if latest is None and current is None and not owners:
        return None
    if latest and latest.instructions == owners and not wanted.probe:
        # Ranks that hear late of an ended remediation's plan would still switch to it.
        ended = {r.metadata.name for r in remediations if r.phase.ended}
        if not unheard or unheard.remediation not in ended or latest.directive.refusal:
            return None
    return wanted.encode()


def _attribution(
    owners: Mapping[str, str], latest: Step | None, current: Directive | None
) -> dict[str, Any]:
    """The fields that say whose each instruction is, and whom a refusal concerns."""
    if not (names := list(dict.fromkeys(owners.values()))):
        return {}
    if latest:
        asking = [name for name in names if not latest.runs(name)]
        is_understood = "remediations" in latest.capabilities
    else:  # what was published while the ranks were heard stands
        asking = [name for name in names if current and current.remediation == name]
        is_understood = bool(current and current.remediations)
    fields: dict[str, Any] = {"remediation": (asking or names)[-1]}
    if len(names) > 1 and is_understood:
        fields["remediations"] = tuple(owners.items())
    return fields


def checkpoint_request(job: TrainingJob, remediations: Sequence[Remediation]) -> str | None:
    asking = next((r for r in remediations if effects_of(r).checkpoint), None)
    if not asking:
        return None
    return _directive(job, asking.number, remediation=asking.metadata.name).encode()


def _directive(job: TrainingJob, generation: int, **fields: Any) -> Directive:
    return Directive(
        job_uid=job.metadata.uid, attempt=job.status.attempt, generation=generation, **fields
    )


def _own_directive(job: TrainingJob, text: str) -> Directive | None:
    try:
        directive = Directive.decode(text)
    except DirectiveError:
        return None
    own = (directive.job_uid, directive.attempt) == (job.metadata.uid, job.status.attempt)
    return directive if own else None
