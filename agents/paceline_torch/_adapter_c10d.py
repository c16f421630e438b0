"""Process groups: Paceline's own, and what it needs to know of the user's from private API."""

import contextlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

T = TypeVar("T")

_OWN = "paceline"
_begun_on_own_groups = 0


def new_own_group(
    timeout: timedelta, ranks: Sequence[int] | None = None, backend: str = "gloo", **options: Any
) -> dist.ProcessGroup:
    """A collective call, also for the ranks that are left out."""
    group: dist.ProcessGroup = dist.new_group(ranks, timeout, backend, group_desc=_OWN, **options)
    return group


def from_every_rank(own: T, device: torch.device) -> list[T]:
    everyone = [own] * dist.get_world_size()
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dist.all_gather_object(everyone, own)
    return everyone


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    """How long the user allows for a transfer."""
    backend: Any = group._get_backend(device)
    timeout: timedelta = backend.options._timeout
    return timeout


def count_diverted_collective() -> None:
    """One of the user's has been begun, though not on the user's group."""
    global _begun_on_own_groups
    _begun_on_own_groups += 1


def collectives_begun() -> tuple[int, ...]:
    """A count for each of the user's groups. If none can be read, a hang's culprit goes unnamed."""
    try:
        groups: list[Any] = list(distributed_c10d._world.pg_map)
        return tuple(
            group._get_sequence_number_for_group() + _begun_on_own_groups
            for group in groups
            if group.group_desc != _OWN
        )
    except (AttributeError, RuntimeError):
        return ()
