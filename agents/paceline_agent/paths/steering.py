"""The node's end of the `linux` driver: keeps the groups that the Fabric names at the plan."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from paceline.api.orders import Orders
from paceline.api.paths import FULL_WEIGHT
from paceline.wire.paths import BusyBucket
from paceline_agent.paths import nexthops
from paceline_agent.paths.nexthops import Group, RouteError, Table
from paceline_agent.paths.state import StateFile

log = logging.getLogger(__name__)

PROTOCOL = 221
"""Marks a changed group. One that has lost it was rewritten by its owner, whose word then holds."""
_MOST_WEIGHT = 256
_MOST_BUCKETS_REPORTED = 256


class Steering:
    def __init__(self, folder: Path) -> None:
        self._file = StateFile(folder / "groups.json", TypeAdapter(dict[int, Group]))
        self._originals = self._file.read() or {}

    def follow(self, orders: Orders) -> None:
        """Returns once the routes are read back to follow the plan; else it changes none."""
        table = nexthops.read_table()
        wanted, nodes = self._restored(table), orders.spec.by_name
        for peer in () if orders.plan.empty else orders.partners:
            present = _checked(nodes[peer].group, peer, table)
            original = wanted.get(present.id, present)
            wanted[present.id] = _planned(original, peer, orders, table.devices)
        pinned = {nodes[pin.peer].group for pin in orders.plan.pins if pin.node == orders.node}
        self._make(wanted, table, pinned)

    def check(self, orders: Orders) -> tuple[BusyBucket, ...]:
        """Raises for a group that could not be steered. Gives the traffic to the probed peers."""
        table = nexthops.read_table()
        others = (node.name for node in orders.spec.nodes if node.name != orders.node)
        nodes = orders.spec.by_name
        groups = {name: _checked(nodes[name].group, name, table) for name in others}
        peers = {groups[peer].id: peer for peer in orders.peers}
        paths = {path.uplink: path.name for path in orders.spec.paths}
        for group in groups.values():
            members = self._originals.get(group.id, group).members
            if not any(table.devices.get(hop) in paths for hop, _ in members):
                raise RouteError("MissingGroup", f"group {group.id} uses none of the uplinks")
        return tuple(
            BusyBucket(
                peer=peers[id_], path=path, position=(index + 0.5) / table.groups[id_].buckets
            )
            for id_, index, hop in nexthops.busy_buckets(peers)
            if (path := paths.get(table.devices.get(hop)))
        )[:_MOST_BUCKETS_REPORTED]

    def restore(self) -> None:
        if self._originals:
            table = nexthops.read_table()
            self._make(self._restored(table), table, pinned=set())

    def _restored(self, table: Table) -> dict[int, Group]:
        return {
            id_: replace(original, members=members)
            for id_, original in self._originals.items()
            if id_ in table.groups and table.groups[id_].protocol == PROTOCOL
            if (members := tuple(m for m in original.members if m[0] in table.devices))
        }

    def _make(self, wanted: Mapping[int, Group], table: Table, pinned: set[int | None]) -> None:
        changes = [group for id_, group in wanted.items() if group != table.groups[id_]]
        before = [table.groups[group.id] for group in changes]
        # The originals are on record before anything changes, and until all is as it was.
        self._remember(self._originals | {g.id: g for g in before if g.protocol != PROTOCOL})
        try:
            nexthops.replace_groups(s for g in changes for s in _steps(g, g.id in pinned))
            now = nexthops.read_table().groups if changes else table.groups
            if any(now.get(group.id) != group for group in changes):
                raise RouteError("RouteError", "the groups do not read back as they were set")
        except RouteError:
            for group in before:
                with contextlib.suppress(RouteError):
                    nexthops.replace_groups([group])
            raise
        for group in changes:
            log.info("ip %s", group.command)
        marked = {id_ for id_, group in now.items() if group.protocol == PROTOCOL}
        self._remember({id_: group for id_, group in self._originals.items() if id_ in marked})

    def _remember(self, originals: dict[int, Group]) -> None:
        if originals != self._originals:
            try:
                self._file.write(originals)
            except OSError as error:
                raise RouteError("RouteError", f"cannot record the routes: {error}") from None
            self._originals = originals


def _planned(original: Group, peer: str, orders: Orders, devices: Mapping[int, str]) -> Group:
    plan, pair = orders.plan, (orders.node, peer)
    paths = {path.uplink: path.name for path in orders.spec.paths}
    path_of = {hop: paths.get(devices[hop]) for hop, _ in original.members}

    pin = next((pin for pin in plan.pins if (pin.node, pin.peer) == pair), None)
    hop_of = {path: hop for hop, path in path_of.items()}
    if pin and all(path in hop_of for path in pin.paths):
        members = [(hop_of[p], weight) for p, weight in zip(pin.paths, pin.weights, strict=True)]
        return replace(original, members=tuple(reversed(members)), idle_timer=0, protocol=PROTOCOL)

    shares = {
        hop: weight * (plan.weight(path, pair) if (path := path_of[hop]) else FULL_WEIGHT)
        for hop, weight in original.members
    }
    kept = {hop: share for hop, share in shares.items() if share}
    untouched = all(shares[hop] == weight * FULL_WEIGHT for hop, weight in original.members)
    # The operator keeps to the limit too, but cannot know which links are down.
    if untouched or len(kept) < min(orders.spec.limits.min_paths, len(shares)):
        return original
    scale = min(1.0, _MOST_WEIGHT / max(kept.values()))
    members = [(hop, max(1, round(share * scale))) for hop, share in kept.items()]
    # With an idle timer, busy flows would stay where they are.
    return replace(original, members=tuple(members), idle_timer=0, protocol=PROTOCOL)


def _steps(group: Group, pinned: bool) -> Iterator[Group]:
    """A bucket cannot be set. But a member that holds them all hands them out from the front, to
    the others in reverse order, which lays each out as one range."""
    if pinned and group.protocol == PROTOCOL:
        yield replace(group, members=group.members[:1])
    yield group


def _checked(id_: int | None, peer: str, table: Table) -> Group:
    if not (group := table.groups.get(id_ or 0)):
        raise RouteError("MissingGroup", f"there is no next-hop group {id_}, for {peer}")
    if not group.buckets:
        raise RouteError("MissingGroup", f"next-hop group {id_}, for {peer}, is not resilient")
    return group
