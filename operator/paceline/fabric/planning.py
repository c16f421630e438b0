"""Makes one plan from what the strategy wants, within the Fabric's limits and the jobs' modes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import TypeVar

from paceline.api.fabric import Driver, Fabric, FabricSpec
from paceline.api.paths import FULL_WEIGHT, Collision, Cut, PathFault, PathIssue, PathPlan
from paceline.api.policy import Mode
from paceline.fabric.tenants import Tenant
from paceline.fabric.validation import some_of

C = TypeVar("C", bound=PathIssue)


@dataclass(frozen=True)
class Brake:
    """Keeps a plan from going further than another."""

    limit: PathPlan
    reason: str


@dataclass(frozen=True)
class Draft:
    plan: PathPlan
    faults: tuple[PathFault, ...]
    collision: Collision | None
    """Like the faults, it now says if it is held, and why."""


def draft_plan(
    fabric: Fabric,
    faults: Sequence[PathFault],
    collision: Collision | None,
    tenants: Sequence[Tenant],
    brake: Brake | None,
) -> Draft:
    cuts: list[Cut] = []
    judged = {}
    # The worst first, so that it is the mildest fault that stays for the sake of minPaths.
    for fault in sorted(faults, key=lambda fault: (fault.clear_since is not None, fault.speed)):
        least = brake.limit.weight(fault.path, fault.nodes) if brake else 0
        cut = Cut(path=fault.path, nodes=fault.nodes, weight=max(fault.weight, least))
        held = _why_not(fault, [*cuts, cut], fabric.spec)
        if brake and cut.weight == FULL_WEIGHT:
            held = held or brake.reason
        judged[fault] = _judged(fault, held, fabric, tenants)
        if not judged[fault].held:
            cuts.append(cut)

    if collision:
        held = "parting them gained nothing" if collision.futile else None
        if brake and not collision.answered_by(brake.limit):
            held = held or brake.reason
        collision = _judged(collision, held, fabric, tenants)
    plan = PathPlan(
        cuts=tuple(sorted(cuts, key=lambda cut: (cut.path, cut.nodes))),
        pins=collision.pins if collision and not collision.held else (),
    )
    return Draft(plan, tuple(judged[fault] for fault in faults), collision)


def _why_not(fault: PathFault, cuts: Sequence[Cut], spec: FabricSpec) -> str | None:
    if fault.weight == FULL_WEIGHT:
        return "its flows would finish no sooner on the other paths"
    if fault.nodes and spec.driver is Driver.FRR:
        return "the frr driver moves only whole paths"
    if _fewest_paths(PathPlan(cuts=tuple(cuts)), spec) < spec.limits.min_paths:
        return f"limits.minPaths keeps {spec.limits.min_paths} of the paths in use"
    return None


def _fewest_paths(plan: PathPlan, spec: FabricSpec) -> int:
    """Between any two nodes. Those that no cut names are all alike."""
    named = {"", *(node for cut in plan.cuts for node in cut.nodes)}
    return min(
        sum(plan.weight(path, pair) > 0 for path in spec.path_names)
        for pair in combinations_with_replacement(named, 2)
    )


def _judged(issue: C, held: str | None, fabric: Fabric, tenants: Sequence[Tenant]) -> C:
    moved = [tenant for tenant in tenants if tenant.movable and issue.affects(tenant.nodes)]
    if held or not moved:
        held = held or "the driver cannot move its jobs"
        return issue.replace(held=held, waits_for=(), watched_jobs=())
    in_force = issue.answered_by(fabric.status.plan)
    has_askers = any(tenant.mode in (Mode.APPROVE, Mode.AUTO) for tenant in moved)
    watched = tuple(tenant.name for tenant in moved if has_askers and tenant.mode is Mode.OBSERVE)
    if fabric.spec.move_watched_jobs:
        moved, watched = [tenant for tenant in moved if tenant.name not in watched], ()
    unwilling = tuple(tenant.name for tenant in moved if not tenant.allows(issue, in_force))
    held = f"the policy of {some_of(unwilling)} does not let it act yet" if unwilling else None
    return issue.replace(held=held, waits_for=unwilling, watched_jobs=watched)
