"""The job's conditions that tell what its ranks have made of Paceline and its directives."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from paceline.api.job import TrainingJobStatus
from paceline.telemetry.steps import Step
from paceline.wire.records import Delegation, DirectiveState, Heartbeat

_DELEGATED = "LinksDelegated"
# The most pressing first.
_DELEGATION_MESSAGES: dict[Delegation, str] = {
    "FailedOver": "A delegated link has lost an interface, and so stays delegated",
    "Unreachable": "A link stays direct, since no interface could connect its delegates",
    "On": "Slow links use delegated transfers",
}
_RANKS_NAMED = 8


class _State(NamedTuple):
    holds: bool
    reason: str
    message: str


def with_rank_conditions(status: TrainingJobStatus, step: Step, now: datetime) -> TrainingJobStatus:
    states = {
        "DirectiveAccepted": _acceptance(step.directive),
        _DELEGATED: _delegation(step, ever=status.condition(_DELEGATED) is not None),
    }
    for kind, state in states.items():
        if state:
            status = status.with_condition(kind, *state, now)
    return status


def with_library_state(
    status: TrainingJobStatus, heartbeats: Iterable[Heartbeat], now: datetime
) -> TrainingJobStatus:
    if not (
        failed := min((p for p in heartbeats if p.failure), key=lambda p: p.rank, default=None)
    ):
        return status
    message = f"Paceline has turned itself off on rank {failed.rank} ({failed.failure}). "
    return status.with_condition(
        "LibraryOn", False, "TurnedOff", f"{message}Training goes on.", now
    )


def _acceptance(state: DirectiveState) -> _State | None:
    if state.refusal:
        message = f"All ranks refused a directive ({state.refusal.reason}). Training goes on."
        return _State(False, "DirectiveRefused", message)
    message = f"Directive {state.generation} is in force since step {state.since_step}."
    return _State(True, "InForce", message) if state.generation else None


def _delegation(step: Step, ever: bool) -> _State | None:
    links = step.pipeline.delegation if step.pipeline else {}
    for state, message in _DELEGATION_MESSAGES.items():
        if ranks := [str(rank) for rank in sorted(links) if links[rank] == state]:
            where = f"from rank {', '.join(ranks[:_RANKS_NAMED])} to the next stage"
            return _State(state != "Unreachable", state, f"{message}: {where}.")
    return _State(False, "Off", "All links are direct.") if ever else None
