"""What this rank has begun in each of the job's process groups. It keeps none of them alive."""

from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist

from paceline.wire.records import Progress
from paceline_torch._c10d import is_users, timeout_of, users_groups

_LONGEST_DESCRIPTION = 128

_groups = WeakKeyDictionary[Any, "Group | None"]()
latest_operations: dict[int, str] = {}
"""By the id of a torch group, the last collective that was begun in it, as far as is known."""


class Group:
    def __init__(self, group: Any) -> None:
        self._group, self.name = ref(group), _name(group)
        self.position, self.ranks = int(group.rank()), int(group.size())
        self.id = id(group)
        self.diverted = 0
        """Collectives that Paceline has carried by another way."""
        self.seen = 0
        """The count of collectives when a wait for them last ended."""
        self.sent_bytes = self.ddp_passes = 0
        """In this step: what its collectives send round a ring, and DDP's synced passes."""
        self._transfers = Counter[tuple[int, int]]()

    @property
    def own(self) -> Any:
        """torch's."""
        if (group := self._group()) is None:
            raise RuntimeError(f"process group {self.name} has been destroyed")
        return group

    @property
    def members(self) -> list[int]:
        """Their global ranks."""
        return dist.get_process_group_ranks(self.own)

    def backend(self, device: torch.device) -> str:
        return str(self.own._get_backend(device).name())

    def timeout(self, device: torch.device) -> timedelta:
        return timeout_of(self.own, device)

    def count_bytes(self, size: int, operation: str) -> None:
        """`size` is that of all ranks' parts together."""
        times = 2 if operation == "all_reduce" else 1
        self.sent_bytes += times * size * (self.ranks - 1) // self.ranks

    @property
    def begun(self) -> int:
        try:
            return int(self.own._get_sequence_number_for_group()) + self.diverted
        except (AttributeError, RuntimeError):  # it is gone, or its backend keeps no count
            return 0

    def count_transfer(self, peer: int, sends: bool) -> None:
        self._transfers[(self.position, peer) if sends else (peer, self.position)] += 1

    def progress(self, device: torch.device) -> Iterator[Progress]:
        """It may be called on any thread, and never touches the device."""
        links, timeout_s = dict(self._transfers), self._timeout_s(device)
        if not (links and device.type == "cpu"):  # gloo counts transfers among its collectives
            yield Progress(self.name, "", self.begun, latest_operations.get(self.id, ""), timeout_s)
        for (sender, receiver), begun in links.items():
            operation = "send" if sender == self.position else "recv"
            yield Progress(self.name, f"{sender} to {receiver}", begun, operation, timeout_s)

    def _timeout_s(self, device: torch.device) -> float:
        try:
            return self.timeout(device).total_seconds()
        except (AttributeError, RuntimeError):
            return 0.0


def group_for(group: Any) -> Group | None:
    """None for one that is not the job's, or that has no other member to wait for."""
    try:
        return _groups[group]
    except KeyError:
        if not is_users(group):
            return None
        return _groups.setdefault(group, Group(group) if group.size() > 1 else None)
    except TypeError:
        return None


def all_groups() -> list[Group]:
    return list(filter(None, map(group_for, users_groups())))


def collectives_begun(apart_from: Any = None) -> int:
    return sum(group.begun for group in all_groups() if group is not group_for(apart_from))


def _name(group: Any) -> str:
    """The same on all its members. All groups along one side of a mesh share a description."""
    if group is dist.group.WORLD:
        return "world"
    description = "" if group.group_desc in ("", "undefined") else f"{group.group_desc} "
    first = dist.get_global_rank(group, 0)
    return f"{description[:_LONGEST_DESCRIPTION]}#{group.group_name[:8]} with rank {first}"
