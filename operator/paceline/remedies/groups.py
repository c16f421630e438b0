"""Chooses the process groups that a remedy moves: those that lose the time."""

from paceline.api.diagnosis import Extent, Finding
from paceline.remedies.base import Context, Declined
from paceline.telemetry.probes import ProbeResult
from paceline.wire.directive import MAX_GROUPS
from paceline.wire.links import Use

ALL_GROUPS: tuple[str, ...] = ()
"""What a directive says to move every busy group that spans nodes."""

_WORTH_MOVING = 0.1
"""The share of the worst group's lost time from which another is moved too."""


def choose_groups(
    context: Context, finding: Finding, probe: ProbeResult, transfers: bool = False
) -> tuple[str, ...] | Declined:
    """The groups' names. It declines if the one that loses most cannot be moved.

    Args:
        transfers: Whether the remedy moves a group's sends and receives too.
    """
    latest = context.steps[-1]
    lost_ms = _lost_ms(context, finding, probe, transfers)
    if not (latest.collectives and "groups" in latest.capabilities and any(lost_ms.values())):
        return ALL_GROUPS

    unmovable, worst_ms = dict(latest.collectives.unmovable), max(lost_ms.values())
    worst = min(group for group, ms in lost_ms.items() if ms == worst_ms)
    if worst in unmovable:
        return Declined(why_unmovable(worst, unmovable[worst]))
    chosen = sorted(
        group
        for group, ms in lost_ms.items()
        if ms >= _WORTH_MOVING * worst_ms and group not in unmovable
    )
    return tuple(chosen) if len(chosen) <= MAX_GROUPS else ALL_GROUPS


def why_unmovable(group: str, reason: str) -> str:
    return f"process group {group} cannot be moved: {reason}"


def _lost_ms(
    context: Context, finding: Finding, probe: ProbeResult, transfers: bool
) -> dict[str, float]:
    """For each group that the fault touches, how long a step waits in it."""
    by_bytes_ms: dict[tuple[str, Use], float]
    if finding.extent in (Extent.LINK, Extent.NODE):
        by_bytes_ms = {(link.group, link.use): link.step_ms for link in probe.slow_links[::-1]}
    else:  # any group's connections may have drawn a slow path
        uses: tuple[Use, ...] = "ring", "transfers"
        by_bytes_ms = {(g, use): 0.0 for g in context.waits.groups_across_pods for use in uses}

    lost_ms: dict[str, float] = {}
    for (group, use), step_ms in by_bytes_ms.items():
        if group and (transfers or use != "transfers"):
            wait_ms = context.waits.least_ms(group, use)
            lost_ms[group] = max(lost_ms.get(group, 0), step_ms if wait_ms is None else wait_ms)
    return lost_ms
