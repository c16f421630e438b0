"""Lists the instructions in force for steps whose ranks did not, as in older recordings.

Such a step shows what ran, but not for whom. It runs each Remediation whose plan it matches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from paceline.api.policy import RemedyName
from paceline.api.remediation import Remediation
from paceline.remedies import REMEDIES
from paceline.telemetry.collectives import CollectivesStep
from paceline.telemetry.steps import Step
from paceline.telemetry.store import Telemetry
from paceline.wire.records import MAX_INSTRUCTIONS, InForce

_NOT_GIVEN: dict[str, Any] = {
    "avoided_links": (),
    "delegated_links": (),
    "multipath": False,
    "pipeline_order": None,
    "reduction": None,
    "slow_ranks": (),
}
_MOST_OWNED = MAX_INSTRUCTIONS - len(_NOT_GIVEN)


def with_instructions(telemetry: Telemetry, remediations: Sequence[Remediation]) -> Telemetry:
    window = telemetry.window
    if not window or not any(map(_is_unlisted, window.steps)):
        return telemetry
    oldest_first = sorted(remediations, key=lambda remediation: remediation.number)
    steps = (_listed(step, oldest_first) if _is_unlisted(step) else step for step in window.steps)
    return replace(telemetry, window=replace(window, steps=tuple(steps)))


def _is_unlisted(step: Step) -> bool:
    return step.directive.generation > 0 and step.directive.instructions is None


def _listed(step: Step, remediations: Sequence[Remediation]) -> Step:
    owned = list(_matching(step, remediations))
    unowned = [
        (instruction, "")
        for instruction, nothing in _NOT_GIVEN.items()
        if instruction not in dict(owned) and not _shows(step, instruction, nothing)
    ]
    since = step.directive.since_step
    # Of the Remediations that have had one plan, the latest comes last, and so counts as its owner.
    instructions = tuple(InForce(*pair, since) for pair in (*unowned, *owned[-_MOST_OWNED:]))
    return replace(step, directive=replace(step.directive, instructions=instructions))


def _matching(step: Step, remediations: Sequence[Remediation]) -> Iterator[tuple[str, str]]:
    """Each instruction that the step shows, with the name of a Remediation that gives it."""
    rebalancing = _rebalancing(step, remediations)
    for remediation in remediations:
        remedy, name = remediation.spec.remedy, remediation.metadata.name
        if remedy is RemedyName.REBALANCE_BATCH and name != rebalancing:
            continue
        plan = REMEDIES[remedy].effects(remediation, lambda _: "").instructions
        if all(_shows(step, instruction, value) for instruction, value in plan.items()):
            yield from ((instruction, name) for instruction, value in plan.items() if value)


def _rebalancing(step: Step, remediations: Sequence[Remediation]) -> str | None:
    """Steps do not show whose samples are moved. The directive names it, or it came before."""
    candidates = [r for r in remediations if r.spec.remedy is RemedyName.REBALANCE_BATCH]
    if any(r.metadata.name == step.directive.remediation for r in candidates):
        return step.directive.remediation
    applied = (r for r in reversed(candidates) if r.status and r.status.applied_at_step is not None)
    return next((r.metadata.name for r in applied), None)


def _shows(step: Step, instruction: str, value: Any) -> bool:
    route = step.collectives or CollectivesStep()
    match instruction:
        case "pipeline_order":
            return bool(step.directed_order == value)
        case "delegated_links":
            return step.pipeline is None or step.pipeline.delegates(value)
        case "reduction":
            return bool(step.reduction_mode == (value.mode if value else "ring"))
        case "slow_ranks":
            return bool(step.batch and step.batch.rebalanced) == bool(value)
        case _:
            return bool(getattr(route, instruction) == value)
