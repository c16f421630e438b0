"""The odds that fresh connections miss the slow paths, going by the connections of a probe.

A switch hashes each connection onto a path by itself, and a group draws all of its connections at
once. So the odds fall with every link of the group that can take a slow path, but not with the
size of the job.
"""

import math
from collections.abc import Iterable, Mapping

from paceline.telemetry.probes import TroubledLink
from paceline.wire.reconnect import MAX_CANDIDATES

NO_COLLISION = 0.5
"""The odds that no two of a candidate's flows share a path. No probe shows it: it is assumed."""

_WANTED_CHANCE = 0.99


def odds_by_group(links: Iterable[TroubledLink], connections_a_link: int) -> dict[str, float]:
    """For each group that has such links, the odds that one candidate has no slow connection."""
    odds: dict[str, float] = {}
    for link in links:
        quick_share = 1 - link.slow_connections / link.connections
        odds[link.group] = odds.get(link.group, 1.0) * quick_share**connections_a_link
    return odds


def chance_of_success(odds: Mapping[str, float], candidates: int) -> float:
    """The chance that every group finds a good candidate among so many."""
    return math.prod(1 - (1 - own) ** candidates for own in odds.values())


def candidates_needed(odds: Mapping[str, float]) -> int:
    """How many make success all but sure, or else as many as the ranks will try."""
    for candidates in range(1, MAX_CANDIDATES):
        if chance_of_success(odds, candidates) >= _WANTED_CHANCE:
            return candidates
    return MAX_CANDIDATES
