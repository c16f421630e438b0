"""When large flows are pinned to paths: as one is drained, and under `Flow` when they collide."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import partial

from paceline.api.diagnosis import PathTrouble
from paceline.api.fabric import Fabric, StrategyName
from paceline.api.paths import Collision, PathFault, PathPlan, Pin, covers
from paceline.fabric.flows import Traffic
from paceline.fabric.strategies.spreading import reroute, spread

# Longer than the reports that loads are averaged over, so that they are all of one plan.
_SETTLED = timedelta(seconds=15)
_FUTILE_REMEMBERED = timedelta(minutes=30)
_MOST_PINS = 512  # the status holds each three times


def follow_reroutes(
    fabric: Fabric,
    traffic: Traffic | None,
    plan: PathPlan,
    faults: Sequence[PathFault],
    jobs: tuple[str, ...],
) -> tuple[Pin, ...]:
    """They are made once for each set of drained paths, and go as one starts to come back."""

    def usable(*nodes: str) -> list[str]:
        moved = any(covers(cut.nodes, nodes) for cut in plan.cuts)  # and so its jobs have agreed
        return _healthy_paths(fabric, faults, *nodes) if moved else []

    status = fabric.status
    if any(cut.weight for cut in plan.cuts):
        return ()
    if plan.cuts == status.plan.cuts:
        return status.reroutes if jobs == status.jobs else ()
    return reroute(traffic, usable)[:_MOST_PINS] if traffic else ()


def follow_collision(
    fabric: Fabric,
    traffic: Traffic | None,
    faults: Sequence[PathFault],
    jobs: tuple[str, ...],
    now: datetime,
) -> Collision | None:
    """It is found, parted, and then judged by the traffic that flows."""
    status, healthy = fabric.status, partial(_healthy_paths, fabric, faults)
    known = status.collision
    if fabric.spec.strategy is not StrategyName.FLOW or (
        known
        and (
            known.jobs != jobs
            or (known.futile and now - known.since > _FUTILE_REMEMBERED)
            or any(set(pin.paths) != set(healthy(pin.node, pin.peer)) for pin in known.pins)
        )
    ):
        return None
    settled = status.applied == status.plan and now - (status.plan.since or now) >= _SETTLED
    if not traffic or not (settled or status.plan.since is None):
        return known
    if known and known.parted_mbps is not None:
        return known
    if known and known.answered_by(status.applied):
        senders = {pin.node for pin in known.pins}
        return known.replace(parted_mbps=round(traffic.sent_mbps(senders)))

    if not (found := spread(traffic, healthy)):
        return None
    link = found.link
    return known or Collision(
        path=link.path,
        nodes=(link.node,),
        trouble=PathTrouble.COLLISION,
        evidence=(
            f"{found.flows} large flows {'leave' if link.outbound else 'arrive'} by it, at "
            f"{traffic.load_mbps[link]:.0f} Mbit/s together, while another path has room"
        ),
        since=now,
        pins=found.pins[:_MOST_PINS],
        jobs=jobs,
        traffic_mbps=round(traffic.sent_mbps({pin.node for pin in found.pins})),
    )


def _healthy_paths(fabric: Fabric, faults: Sequence[PathFault], *nodes: str) -> list[str]:
    bad = {fault.path for fault in faults if fault.affects(nodes)}
    return [path for path in fabric.spec.path_names if path not in bad]
