"""What this rank has begun in each of the job's process groups. It keeps none of them alive."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist

from paceline.wire.records import MAX_POSITIONS, Position, Progress
from paceline_torch._c10d import is_coalescing, is_destroyed, timeout_of, users_groups

_LONGEST_DESCRIPTION = 128

_groups = WeakKeyDictionary[Any, "Group | None"]()


class Group:
    def __init__(self, group: Any) -> None:
        self._group = ref(group)
        self.name = _name(group)
        self.position = int(group.rank())
        self.ranks = int(group.size())
        self.id = id(group)
        self.latest_operation = ""
        """The last collective that was begun in it, as far as is known."""

        self.diverted = 0
        """Collectives that torch's count lacks: those of other routes, and of replayed graphs."""
        self.called = 0
        """The collectives that Python has begun. Unlike torch's count, it never has transfers."""
        self.unshared = 0
        """What torch has counted that the other members have not, as gloo does with transfers."""
        self.at_start = 0
        """The count of collectives when the run began."""
        self.seen = 0
        """The count of collectives when a wait for them last ended."""
        self.sent_bytes = 0
        """What its collectives have sent round a ring in this step."""
        self.largest_bytes = 0
        """Of any one collective so far."""
        self.ddp_passes = 0
        """DDP's backward passes in this step that have synchronized gradients."""
        self.is_used_by_other_threads = False
        self.is_captured = False
        """Whether a CUDA graph has ever captured one of its collectives."""
        self.holder = ""
        """What is tied to its NCCL communicator, outside the group."""
        self.transfers = Counter[tuple[int, int]]()
        """By the positions of sender and receiver."""
        self.batched_transfers = Counter[tuple[int, int]]()
        """Those of them that NCCL has sent in batches."""

    @property
    def own(self) -> Any:
        """The torch ProcessGroup."""
        if (group := self._group()) is None:
            raise RuntimeError(f"process group {self.name} has been destroyed")
        return group

    @property
    def members(self) -> list[int]:
        """The members' global ranks."""
        return dist.get_process_group_ranks(self.own)

    def positions_of(self, ranks: Sequence[int]) -> list[int]:
        """Where these global ranks are in the group."""
        positions = {rank: position for position, rank in enumerate(self.members)}
        return [positions[rank] for rank in ranks]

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
        """How many collectives the host has begun. On CUDA, the device may be far behind."""
        try:
            return int(self.own._get_sequence_number_for_group()) + self.diverted
        except (AttributeError, RuntimeError):  # it is gone, or its backend keeps no count
            return 0

    @property
    def traffic(self) -> int:
        """A count that rises whenever this rank begins a collective or a transfer in it."""
        return self.begun + sum(dict(self.transfers).values())

    @property
    def has_collectives(self) -> bool:
        """False if it has carried only transfers."""
        return bool(self.called or (self.begun and not self.transfers))

    def shared_count(self, device: torch.device) -> tuple[str, int]:
        """A count of collectives with its kind, the same on all members that give that kind."""
        if self.transfers and device.type != "cpu":
            return "called", self.called
        return "begun", _shared_count(self) - self.at_start

    def count_transfer(self, peer: int, sends: bool) -> None:
        ends = (self.position, peer) if sends else (peer, self.position)
        self.transfers[ends] += 1
        if is_coalescing(self.own):
            self.batched_transfers[ends] += 1

    def progress(self, device: torch.device) -> Iterator[Progress]:
        """It may be called on any thread, and never touches the device."""
        links, timeout_s = dict(self.transfers), self._timeout_s(device)
        if not (links and device.type == "cpu"):  # gloo counts transfers among its collectives
            yield Progress(self.name, "", self.begun, self.latest_operation, timeout_s)
        for (sender, receiver), begun in links.items():
            operation = "send" if sender == self.position else "recv"
            yield Progress(self.name, f"{sender} to {receiver}", begun, operation, timeout_s)

    def _timeout_s(self, device: torch.device) -> float:
        try:
            return self.timeout(device).total_seconds()
        except (AttributeError, RuntimeError):
            return 0.0


class Positions:
    """Reads where each step ends, in the groups whose members all have the same count there."""

    def __init__(self) -> None:
        """All ranks make it at the same point of the program, and count from there."""
        for group in all_groups():
            group.at_start = _shared_count(group)
        self._last = WeakKeyDictionary({group: group.at_start for group in all_groups()})

    def at_end_of_step(self, device: torch.device) -> tuple[Position, ...]:
        found = []
        for group in sorted(all_groups(), key=lambda group: -group.ranks):
            count = _shared_count(group)
            has_moved = count != self._last.get(group, 0)
            self._last[group] = count
            # Some versions of torch count NCCL's batches of transfers, and not in the call itself.
            is_inexact = group.transfers and device.type != "cpu"
            if has_moved and not (is_inexact or group.is_used_by_other_threads):
                found.append(Position(group.name, count - group.at_start))
        return tuple(found[:MAX_POSITIONS])


def _shared_count(group: Group) -> int:
    return max(0, group.begun - group.unshared)


def group_for(group: Any) -> Group | None:
    """None for a group that is not the job's, or that has no other member to wait for."""
    try:
        return _groups[group]
    except KeyError:
        if is_destroyed(group):
            return None
        return _groups.setdefault(group, Group(group) if group.size() > 1 else None)
    except TypeError:
        return None


def all_groups() -> list[Group]:
    return list(filter(None, map(group_for, users_groups())))


def collectives_begun(apart_from: Any = None) -> int:
    return sum(group.begun for group in all_groups() if group is not group_for(apart_from))


def traffic() -> int:
    """A count that rises whenever this rank begins a collective or a transfer."""
    return sum(group.traffic for group in all_groups())


def _name(group: Any) -> str:
    """The same on all its members. All groups along one side of a mesh share a description."""
    if group is dist.group.WORLD:
        return "world"
    description = "" if group.group_desc in ("", "undefined") else f"{group.group_desc} "
    first = dist.get_global_rank(group, 0)
    return f"{description[:_LONGEST_DESCRIPTION]}#{group.group_name[:8]} with rank {first}"
