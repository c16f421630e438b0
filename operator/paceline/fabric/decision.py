"""One pass over a Fabric: follow its faults, make its plan, and track the plan's rollout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from paceline.api.fabric import Fabric
from paceline.api.paths import FabricStatus, PathPlan
from paceline.fabric.faults import follow_faults
from paceline.fabric.health import with_health
from paceline.fabric.pins import follow_collision, follow_reroutes
from paceline.fabric.planning import Brake, draft_plan
from paceline.fabric.probe_history import Evidence
from paceline.fabric.tenants import Tenant
from paceline.wire.paths import Misconfiguration

PATIENCE = timedelta(seconds=20)
_FIRST_PAUSE, _MOST_DOUBLINGS = timedelta(minutes=1), 6
_DRY_RUN = "this is a dry run"


@dataclass(frozen=True, kw_only=True)
class FabricInputs:
    evidence: Evidence
    tenants: Sequence[Tenant]
    in_force: bool
    """Whether the driver reads back the stored plan."""
    trying_since: datetime
    """When this operator first gave the driver that plan."""
    problem: Misconfiguration | None = None
    silent: Sequence[str] = ()
    """Nodes whose agents do not report."""
    released: bool = False
    """The Fabric or Paceline is being removed."""
    now: datetime


@dataclass(frozen=True)
class Decision:
    status: FabricStatus
    dry_run_plan: PathPlan | None = None
    """What the plan would be, in a dry run."""


def decide(fabric: Fabric, inputs: FabricInputs) -> Decision:
    """All that it remembers is in the status, so a restarted caller carries straight on."""
    is_misnamed = bool(inputs.problem and inputs.problem.reason == "UnknownInterface")
    inputs = replace(inputs, evidence=inputs.evidence.verified_by(fabric.status, is_misnamed))
    now, tenants = inputs.now, inputs.tenants
    fabric = fabric.replace(status=_with_rollout(fabric.status, inputs))
    jobs = tuple(sorted(tenant.name for tenant in tenants))
    faults, past = follow_faults(fabric, inputs.evidence, tenants, now)
    collision = follow_collision(fabric, inputs.evidence.traffic, faults, jobs, now)
    brake = _brake(fabric.status, inputs)
    draft = draft_plan(fabric, faults, collision, tenants, brake)

    dry_run_plan = None
    if fabric.spec.dry_run:
        # No job is asked for its consent to a dry run.
        cleared = [tenant.once_cleared() for tenant in tenants]
        dry_run_plan = draft_plan(fabric, faults, collision, cleared, brake).plan
        draft = draft_plan(fabric, faults, collision, tenants, Brake(PathPlan(), _DRY_RUN))
    # Under a brake no new pin may be made, so the traffic is not looked at.
    traffic = None if brake else inputs.evidence.traffic
    reroutes = follow_reroutes(fabric, traffic, draft.plan, faults, jobs)
    pins = tuple({(pin.node, pin.peer): pin for pin in reroutes + draft.plan.pins}.values())
    plan = fabric.status.plan
    if (draft.plan.cuts, pins) != (plan.cuts, plan.pins):
        plan = PathPlan(generation=plan.generation + 1, since=now, cuts=draft.plan.cuts, pins=pins)
    status = fabric.status.replace(
        faults=draft.faults,
        past_faults=past,
        collision=draft.collision,
        reroutes=reroutes,
        jobs=jobs,
        plan=plan,
    )
    status = with_health(
        fabric.replace(status=status),
        inputs.evidence.survey,
        problem=inputs.problem,
        silent=inputs.silent,
        in_force=inputs.in_force and plan is fabric.status.plan,
        now=now,
    )
    return Decision(status, dry_run_plan)


def _with_rollout(status: FabricStatus, inputs: FabricInputs) -> FabricStatus:
    plan, now = status.plan, inputs.now
    if status.retry_at and now >= status.retry_at:
        status = status.replace(retry_at=None)
    goes_further = not set(plan.pins) <= set(status.applied.pins) or any(
        cut.weight < status.applied.weight(cut.path, cut.nodes) for cut in plan.cuts
    )
    if inputs.in_force:
        return status.replace(applied=plan, rollbacks=0 if goes_further else status.rollbacks)
    if goes_further and now - inputs.trying_since >= PATIENCE:
        pause = _FIRST_PAUSE * 2 ** min(status.rollbacks, _MOST_DOUBLINGS)
        return status.replace(rollbacks=status.rollbacks + 1, retry_at=now + pause)
    return status


def _brake(status: FabricStatus, inputs: FabricInputs) -> Brake | None:
    if inputs.released:
        return Brake(PathPlan(), "Paceline is giving up this Fabric")
    if status.retry_at:
        return Brake(status.applied, "the last plan could not be applied")
    return Brake(status.plan, "the Fabric is not ready") if inputs.problem else None
