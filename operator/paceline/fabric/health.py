"""A Fabric's conditions and the health of its paths, and the Events that tell of their changes."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from datetime import datetime, timedelta
from math import isfinite

from paceline.api.base import Event, with_condition
from paceline.api.fabric import Fabric
from paceline.api.paths import FabricStatus, PathHealth, PathStatus
from paceline.api.reduction import AggregatorStatus
from paceline.fabric.survey import Survey
from paceline.fabric.validation import some_of
from paceline.wire.paths import Misconfiguration

_FIGURES_LAST = timedelta(minutes=1)
_USABLE, _FREE_TO_REPAIR, _HELD = "AggregatorsUsable", "FreeToRepair", "HeldByWatchedJobs"

_State = tuple[bool | None, str, str]


def with_health(
    fabric: Fabric,
    survey: Survey,
    *,
    problem: Misconfiguration | None,
    silent: Sequence[str],
    in_force: bool,
    now: datetime,
) -> FabricStatus:
    status = fabric.status
    paths = tuple(_path_status(name, status, survey) for name in fabric.spec.path_names)
    stale = survey.paths and now - (status.measured_at or now) >= _FIGURES_LAST
    if stale or [(p.health, p.verified) for p in paths] != [
        (p.health, p.verified) for p in status.paths
    ]:
        status = status.replace(paths=paths, measured_at=now)

    unheard = f" No agent reports from {some_of(silent)}." if silent else ""
    ready = True, "Ready", f"The {fabric.spec.driver} driver is ready.{unheard}"
    states: dict[str, _State] = {
        "Ready": (False, problem.reason, problem.message) if problem else ready,
        "PathsHealthy": _paths_state(status, survey),
        "Applied": _plan_state(fabric, in_force),
    }
    held = any(issue.watched_jobs for issue in status.issues)
    if held or status.condition(_FREE_TO_REPAIR):
        states[_FREE_TO_REPAIR] = _repair_state(fabric)
    conditions = status.conditions
    for kind, (holds, reason, message) in states.items():
        conditions = with_condition(
            conditions, kind, holds, reason=reason, message=message, now=now
        )
    return status.replace(conditions=conditions)


def with_readiness(
    status: FabricStatus, problem: Misconfiguration | None, now: datetime
) -> FabricStatus:
    """For a Fabric with no paths."""
    reason, message = (
        astuple(problem) if problem else ("Ready", "It offers in-network reduction alone.")
    )
    conditions = with_condition(
        status.conditions, "Ready", not problem, reason=reason, message=message, now=now
    )
    return status.replace(conditions=conditions)


def with_aggregators(
    status: FabricStatus, aggregators: tuple[AggregatorStatus, ...], now: datetime
) -> FabricStatus:
    conditions = tuple(c for c in status.conditions if aggregators or c.type != _USABLE)
    problems = [
        f"spec.aggregators[{n}]: {each.problem}."
        for n, each in enumerate(aggregators)
        if each.problem
    ]
    if aggregators:
        reason, message = (
            ("Unusable", problems[0]) if problems else ("Usable", "All can be offered.")
        )
        conditions = with_condition(
            conditions, _USABLE, not problems, reason=reason, message=message, now=now
        )
    return status.replace(aggregators=aggregators, conditions=conditions)


def fabric_events(old: FabricStatus, new: FabricStatus) -> Iterator[Event]:
    before = {(issue.finding.identity, issue.trouble) for issue in old.issues}
    for issue in new.issues:
        if (issue.finding.identity, issue.trouble) not in before:
            yield Event("BadPath", issue.finding.message, warning=True)
    for fault in new.past_faults:
        if fault not in old.past_faults:
            yield Event("PathRestored", f"The fault on {fault.finding.place} has ended.")
    said = {(c.type, c.reason) for c in old.conditions}
    for c in new.conditions:
        is_unready = (c.type, c.status) == ("Ready", "False")
        warning = is_unready or c.reason in ("EveryPathBad", "RolledBack", "Unverified", _HELD)
        if warning and (c.type, c.reason) not in said:
            yield Event(c.reason, c.message, warning=True)
    known = {(aggregator.name, aggregator.problem) for aggregator in old.aggregators}
    for aggregator in new.aggregators:
        if aggregator.problem and (aggregator.name, aggregator.problem) not in known:
            message = f"Aggregator {aggregator.name} cannot be used: {aggregator.problem}."
            yield Event("AggregatorUnusable", message, warning=True)
    if new.applied != old.applied:
        yield Event("PlanApplied", _in_force(new))


def _path_status(name: str, status: FabricStatus, survey: Survey) -> PathStatus:
    faults = [fault for fault in status.faults if fault.path == name]
    bad = [fault.nodes for fault in faults if not fault.clear_since]
    reading = survey.paths.get(name)
    verified = name in status.verified_paths or bool(reading and reading.answered) or None
    if any(path == name for path, _ in survey.unverified):
        health = PathHealth.UNVERIFIED
    elif () in bad or () in survey.ailing:
        health = PathHealth.BAD
    elif faults:
        health = PathHealth.PARTLY_BAD if bad else PathHealth.RECOVERING
    else:
        health = PathHealth.HEALTHY if reading and verified else PathHealth.UNKNOWN
    if not reading or not (reading.answered or reading.dead):  # a first probe may be lost
        return PathStatus(name=name, health=health, verified=verified)
    return PathStatus(
        name=name,
        health=health,
        verified=verified,
        rtt_ms=round(reading.rtt_ms, 3) if isfinite(reading.rtt_ms) else None,
        rate_mbps=round(reading.rate_mbps) or None,
        lost_percent=round(100 * reading.loss, 1),
        marked_percent=round(100 * reading.marks, 1),
    )


def _paths_state(status: FabricStatus, survey: Survey) -> _State:
    """With no measured figure in it, or the status would be rewritten at every look."""
    if survey.ailing:
        nodes = sorted(node for scope in survey.ailing for node in scope)
        where, cause = (f" of {some_of(nodes)}", "node") if nodes else ("", "load")
        message = f"Every path{where} is bad, so the cause is the {cause}. No route can help."
        return False, "EveryPathBad", message
    if not survey.paths:
        return None, "NoProbes", "No probes have been heard. They follow running jobs."
    if bad := [fault.finding.place for fault in status.faults if not fault.clear_since]:
        return False, "BadPath", f"Trouble on {some_of(bad)}."
    if unverified := [path + "".join(f" at {n}" for n in at) for path, at in survey.unverified]:
        message = f"No probe has ever been answered on {some_of(unverified)}, so nothing is cut."
        return None, "Unverified", f"{message} Check its uplink, its addresses and the cabling."
    return True, "Healthy", "No path is clearly worse than another."


def _repair_state(fabric: Fabric) -> _State:
    if not (issue := next((each for each in fabric.status.issues if each.watched_jobs), None)):
        return True, "NotHeld", "No job that is only watched holds a repair back."
    message = (
        f"The repair of {issue.finding.place} is held back for all jobs by "
        f"{some_of(issue.watched_jobs)}, whose policy only observes. To let it go ahead, run: "
        f"kubectl patch fabric {fabric.metadata.name} --type=merge "
        """-p '{"spec":{"moveWatchedJobs":true}}'"""
    )
    return False, _HELD, message


def _plan_state(fabric: Fabric, in_force: bool) -> _State:
    status = fabric.status
    if status.retry_at:
        message = "A plan was never read back in force, and is rolled back."
        return (
            False,
            "RolledBack",
            f"{message} The next may come at {status.retry_at:%H:%M:%S} UTC.",
        )
    if not status.plan.generation:
        in_force = True  # nothing was ever asked for
    if not in_force:
        return False, "Applying", f"Plan {status.plan.generation} has not been read back."
    reason = "DryRun" if fabric.spec.dry_run else "NoPlan" if status.plan.empty else "InForce"
    return True, reason, _in_force(status)


def _in_force(status: FabricStatus) -> str:
    plan = status.applied
    if plan.empty:
        return "All paths have their usual shares."
    changes = [
        f"{cut.path}{''.join(f' at {node}' for node in cut.nodes)} has {cut.weight}% of its share"
        for cut in plan.cuts
    ]
    changes += ["large flows are pinned"] * bool(plan.pins)
    return f"Plan {plan.generation} is in force: {some_of(changes)}."
