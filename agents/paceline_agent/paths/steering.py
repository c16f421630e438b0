"""The node's end of the `linux` driver: keeps the groups that the Fabric names at the plan."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from paceline.api.orders import AgentConfig
from paceline.api.paths import FULL_WEIGHT
from paceline.wire.paths import BusyBucket
from paceline_agent.paths import nexthops
from paceline_agent.paths.nexthops import Group, RouteError, Table
from paceline_agent.paths.state import StateFile

log = logging.getLogger(__name__)

_MOST_WEIGHT = 256
_MOST_BUCKETS_REPORTED = 256


@dataclass(frozen=True)
class _Change:
    original: Group
    written: tuple[Group, ...]
    """What the agent may have left it as."""


class Steering:
    def __init__(self, folder: Path) -> None:
        self._file = StateFile(folder / "groups.json", TypeAdapter(dict[int, _Change]))
        self._changes = self._file.read() or {}

    def follow(self, config: AgentConfig) -> Table:
        """The routes, read back to follow the plan. If it raises, it has changed none."""
        table = nexthops.read_table()
        wanted, nodes = self._originals(table), config.spec.by_name
        for peer in () if config.plan.empty else config.partners:
            present = _checked(nodes[peer].group, peer, table)
            original = wanted.get(present.id, present)
            wanted[present.id] = _planned(original, peer, config, table.devices)
        pinned = {nodes[pin.peer].group for pin in config.plan.pins if pin.node == config.node}
        return self._make(wanted, table, pinned)

    def restore(self) -> None:
        if self._changes:
            table = nexthops.read_table()
            self._make(self._originals(table), table, pinned=set())

    def _originals(self, table: Table) -> dict[int, Group]:
        """A group that its owner has rewritten since has none: the owner's word holds."""
        return {
            id_: replace(change.original, members=members)
            for id_, change in self._changes.items()
            if id_ in table.groups and any(map(table.groups[id_].remains_of, change.written))
            if (members := tuple(m for m in change.original.members if m[0] in table.devices))
        }

    def _make(self, wanted: Mapping[int, Group], table: Table, pinned: set[int | None]) -> Table:
        originals = {**table.groups, **self._originals(table)}
        differing = [group for id_, group in wanted.items() if group != table.groups[id_]]
        before = [table.groups[group.id] for group in differing]
        if differing:
            # On record before anything changes, so that the agent may die at any point.
            under_way = {
                new.id: _Change(originals[new.id], (old, new))
                for old, new in zip(before, differing, strict=True)
            }
            self._remember(self._changes | under_way)
            try:
                table = _write(differing, pinned)
            except RouteError:
                for group in before:
                    with contextlib.suppress(RouteError):
                        nexthops.replace_groups([group])
                raise
        self._remember(
            {id_: _Change(originals[id_], (g,)) for id_, g in wanted.items() if g != originals[id_]}
        )
        return table

    def _remember(self, changes: dict[int, _Change]) -> None:
        if changes != self._changes:
            try:
                self._file.write(changes)
            except OSError as error:
                raise RouteError("RouteError", f"cannot record the routes: {error}") from None
            self._changes = changes


def check_groups(config: AgentConfig, table: Table) -> None:
    """All that its config names, so that a mistake shows before any job needs them."""
    uplinks = {path.uplink for path in config.spec.paths}
    for node in config.spec.nodes:
        if node.name != config.node:
            group = _checked(node.group, node.name, table)
            if not any(table.devices.get(hop) in uplinks for hop, _ in group.members):
                raise RouteError("MissingGroup", f"group {group.id} uses none of the uplinks")


def traffic_to_peers(config: AgentConfig, table: Table) -> tuple[BusyBucket, ...]:
    nodes, paths = config.spec.by_name, {path.uplink: path.name for path in config.spec.paths}
    peers = {_checked(nodes[peer].group, peer, table).id: peer for peer in config.peers}
    return tuple(
        BusyBucket(peer=peers[id_], path=path, position=(index + 0.5) / table.groups[id_].buckets)
        for id_, index, hop in nexthops.busy_buckets(peers)
        if (path := paths.get(table.devices.get(hop)))
    )[:_MOST_BUCKETS_REPORTED]


def _write(groups: Sequence[Group], pinned: set[int | None]) -> Table:
    nexthops.replace_groups(step for group in groups for step in _steps(group, group.id in pinned))
    table = nexthops.read_table()
    if any(table.groups.get(group.id) != group for group in groups):
        raise RouteError("RouteError", "the groups do not read back as they were set")
    for group in groups:
        log.info("ip %s", group.command)
    return table


def _planned(original: Group, peer: str, config: AgentConfig, devices: Mapping[int, str]) -> Group:
    plan, pair = config.plan, (config.node, peer)
    paths = {path.uplink: path.name for path in config.spec.paths}
    path_of = {hop: paths.get(devices[hop]) for hop, _ in original.members}

    pin = next((pin for pin in plan.pins if (pin.node, pin.peer) == pair), None)
    hop_of = {path: hop for hop, path in path_of.items()}
    if pin and all(path in hop_of for path in pin.paths):
        members = [(hop_of[p], weight) for p, weight in zip(pin.paths, pin.weights, strict=True)]
        return replace(original, members=tuple(reversed(members)), idle_timer=0)

    shares = {
        hop: weight * (plan.weight(path, pair) if (path := path_of[hop]) else FULL_WEIGHT)
        for hop, weight in original.members
    }
    kept = {hop: share for hop, share in shares.items() if share}
    untouched = all(shares[hop] == weight * FULL_WEIGHT for hop, weight in original.members)
    # The operator keeps to the limit too, but cannot know which links are down.
    if untouched or len(kept) < min(config.spec.limits.min_paths, len(shares)):
        return original
    scale = min(1.0, _MOST_WEIGHT / max(kept.values()))
    members = [(hop, max(1, round(share * scale))) for hop, share in kept.items()]
    # With an idle timer, busy flows would stay where they are.
    return replace(original, members=tuple(members), idle_timer=0)


def _steps(group: Group, pinned: bool) -> Iterator[Group]:
    """A bucket cannot be set. But a member that holds them all hands them out from the front, to
    the others in reverse order, which lays each out as one range."""
    if pinned:
        yield replace(group, members=group.members[:1])
    yield group


def _checked(id_: int | None, peer: str, table: Table) -> Group:
    if not (group := table.groups.get(id_ or 0)):
        raise RouteError("MissingGroup", f"there is no next-hop group {id_}, for {peer}")
    if not group.buckets:
        raise RouteError("MissingGroup", f"next-hop group {id_}, for {peer}, is not resilient")
    return group
