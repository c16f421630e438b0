"""Which of the job's process groups a directive is for, and how each lies on the nodes."""

import os
import socket
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.nodes import node_numbers
from paceline_torch._c10d import is_destroyed
from paceline_torch._measure.groups import Group, all_groups


class Spread(NamedTuple):
    """A group that spans several nodes."""

    group: Group
    nodes: list[list[int]]
    """Its global ranks, node by node."""


class Selection:
    """`end_step` runs on the job's thread, and all else on the agreement's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._node_of: list[int] = []
        """Each rank's node. It is gathered once."""
        self._traffic = WeakKeyDictionary[Group, int]()
        self._busy: frozenset[Group] = frozenset()
        self.end_step()

    @property
    def busy(self) -> list[Group]:
        """The groups that the last step has used."""
        return [group for group in self._busy if not has_ended(group)]

    def end_step(self) -> None:
        traffic = {group: group.traffic for group in groups_on(self._device)}
        busy = {group for group, count in traffic.items() if count != self._traffic.get(group, 0)}
        # Beside NCCL, a gloo group carries a framework's bookkeeping, and not its tensors.
        on_nccl = {group for group in busy if group.backend(self._device) == "nccl"}
        self._busy = frozenset(on_nccl or busy)
        self._traffic = WeakKeyDictionary(traffic)

    def choose(
        self,
        purpose: str,
        names: Collection[str],
        ballot: Ballot,
        wants: Callable[[Group], bool] = lambda _: True,
    ) -> list[Spread]:
        """This rank's groups among those named, in one order on all ranks. All call it at once.

        With no names, it takes those that the last step used, and that a member `wants`. Members
        may be in different steps, so the first to speak decides for its group.
        """
        if not self._node_of:
            self._node_of = node_numbers(ballot, _own_node())
        chosen = []
        for group in sorted(groups_on(self._device), key=lambda group: group.name):
            if names and group.name not in names:
                continue
            if len(nodes := self._nodes_of(group)) < 2:
                continue
            own_view = str(group in self._busy and wants(group))
            if names or ballot.decide(f"{purpose}/{group.name}", own_view) == str(True):
                chosen.append(Spread(group, nodes))
        return chosen

    def node_of(self, rank: int) -> int:
        return self._node_of[rank]

    def _nodes_of(self, group: Group) -> list[list[int]]:
        by_node = defaultdict[int, list[int]](list)
        for rank in group.members:
            by_node[self._node_of[rank]].append(rank)
        return list(by_node.values())


def groups_on(device: torch.device) -> list[Group]:
    """The job's groups that have a backend for the device."""
    return [
        group
        for group in all_groups()
        if device.type in {each.type for each in group.own._device_types}
    ]


def uses_trees(group: Group, device: torch.device) -> bool:
    """Whether its all-reduces may take NCCL's trees, as they do unless NCCL_ALGO is Ring."""
    return group.backend(device) == "nccl" and os.environ.get("NCCL_ALGO", "").lower() != "ring"


def has_ended(group: Group) -> bool:
    """Whether the job has destroyed the group."""
    try:
        return is_destroyed(group.own)
    except RuntimeError:
        return True


def _own_node() -> str:
    name = os.environ.get("GROUP_RANK") or socket.gethostname()
    return f"{zlib.crc32(name.encode()):x}"
