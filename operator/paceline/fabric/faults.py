"""Follows each bad path from the first sign of trouble until it has its full weight again."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

from paceline.api.fabric import Fabric
from paceline.api.paths import FULL_WEIGHT, PathFault, Scope, covers
from paceline.fabric.probe_history import Evidence
from paceline.fabric.signs import Sign
from paceline.fabric.strategies import STRATEGIES
from paceline.fabric.strategies.strategy import Choices
from paceline.fabric.tenants import Tenant

MAX_FAULTS = 64
_REMEMBERED, _MOST_REMEMBERED = timedelta(hours=1), 16
_MOST_DOUBLINGS = 6
_STEPS_IN_A_HOLD = 6
_OUTLASTS_THE_WINDOW = timedelta(seconds=6)


def follow_faults(
    fabric: Fabric, evidence: Evidence, tenants: Sequence[Tenant], now: datetime
) -> tuple[tuple[PathFault, ...], tuple[PathFault, ...]]:
    """The open faults, and those that have ended lately."""
    past = [f for f in fabric.status.past_faults if now - (f.rises_at or now) < _REMEMBERED]
    faults = []
    for fault in (*fabric.status.faults, *_new_faults(fabric, evidence, now)):
        if not any(fault.affects(tenant.nodes) for tenant in tenants):
            continue
        if sign := evidence.survey.signs.get((fault.path, fault.nodes)):
            faults.append(_while_bad(fault, sign, fabric, evidence, now))
        elif not _seen_healthy(fault, evidence):
            faults.append(fault)  # silence proves nothing
        elif (rising := _while_healthy(fault, fabric, now)) is None:
            past.append(fault)
        else:
            faults.append(rising)
    return tuple(faults[:MAX_FAULTS]), tuple(past[-_MOST_REMEMBERED:])


def _new_faults(fabric: Fabric, evidence: Evidence, now: datetime) -> Iterator[PathFault]:
    known = {(fault.path, fault.nodes) for fault in fabric.status.faults}
    relapses = {(f.path, f.nodes): f.relapses + 1 for f in fabric.status.past_faults}
    for place, sign in evidence.survey.signs.items():
        if place in evidence.lasting and place not in known:
            yield PathFault(
                path=place[0],
                nodes=place[1],
                since=now,
                weight=FULL_WEIGHT,
                relapses=relapses.get(place, 0),
                **_described(sign),
            )


def _while_bad(
    fault: PathFault, sign: Sign, fabric: Fabric, evidence: Evidence, now: datetime
) -> PathFault:
    strategy = STRATEGIES[fabric.spec.strategy]
    weight = strategy.weight(sign, _choices(fault.nodes, fabric, evidence), fault.weight)
    if not fault.clear_since:
        if (weight, sign.trouble) == (fault.weight, fault.trouble):
            return fault.replace(rises_at=None)  # figures that merely wander are not worth a write
        # While the probes' window still holds a fault that has ended, it looks like a milder one.
        milder = weight >= fault.weight and sign.speed >= fault.speed
        if milder and (not fault.rises_at or now < fault.rises_at):
            wait = max(_hold(fault, fabric), _OUTLASTS_THE_WINDOW)
            return fault.replace(rises_at=fault.rises_at or now + wait)
    had_come_back = fault.clear_since and now >= fault.clear_since + _hold(fault, fabric)
    return fault.replace(
        weight=weight,
        clear_since=None,
        rises_at=None,
        relapses=fault.relapses + bool(had_come_back),
        **_described(sign),
    )


def _while_healthy(fault: PathFault, fabric: Fabric, now: datetime) -> PathFault | None:
    if not fault.clear_since or not fault.rises_at:
        return fault.replace(clear_since=now, rises_at=now + _hold(fault, fabric))
    if now < fault.rises_at:
        return fault
    weight = STRATEGIES[fabric.spec.strategy].returning(fault.weight)
    step = timedelta(seconds=max(1, fabric.spec.limits.hold_seconds // _STEPS_IN_A_HOLD))
    return fault.replace(weight=weight, rises_at=now + step) if weight < FULL_WEIGHT else None


def _seen_healthy(fault: PathFault, evidence: Evidence) -> bool:
    survey = evidence.survey
    within_another = any(
        path == fault.path and covers(scope, fault.nodes) for path, scope in survey.signs
    )
    return survey.measures(fault.nodes) and not within_another


def _hold(fault: PathFault, fabric: Fabric) -> timedelta:
    doublings = min(fault.relapses, _MOST_DOUBLINGS)
    return timedelta(seconds=fabric.spec.limits.hold_seconds << doublings)


def _choices(scope: Scope, fabric: Fabric, evidence: Evidence) -> Choices:
    bad = {path for path, other in evidence.survey.signs if covers(other, scope)}
    paths, traffic = len(fabric.spec.paths), evidence.traffic
    return Choices(paths, paths - len(bad), traffic.most_flows_a_node if traffic else None)


def _described(sign: Sign) -> dict[str, Any]:
    return {"trouble": sign.trouble, "evidence": sign.evidence, "speed": round(sign.speed, 3)}
