"""Process groups: Paceline's own, and what it needs to know of the user's from private API."""

import contextlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed import distributed_c10d

from paceline.wire.directive import DirectiveError
from paceline_torch._descriptors import check_descriptors
from paceline_torch._transport.interfaces import address_towards_master, interfaces_of_job

T = TypeVar("T")

OWN_GROUP = "paceline"

MOST_GLOO_RANKS = 256
"""gloo connects every pair of ranks, so N of them ask the job's store 2N² times."""

_CONNECT_TIMEOUT = timedelta(minutes=1)
_UNUSED_TAG = 2**31 - 1


def check_gloo_group(ranks: int) -> None:
    """Raises DirectiveError if a gloo group of that size would cost the job too much."""
    if ranks > MOST_GLOO_RANKS:
        raise DirectiveError(
            f"unfit: it needs a gloo group of {ranks} ranks, and the limit is {MOST_GLOO_RANKS}"
        )
    check_descriptors(ranks)


def new_gloo_group(store: Store, ranks: Sequence[int], timeout: timedelta) -> Any:
    """Its ring runs in the order given. Only members take part, and the others get None.

    It bypasses `new_group`, which under `device_id=` makes the others split NCCL's communicator,
    and wait there for the members for ever.

    gloo applies `timeout` to collectives only. A send or a receive must be given it in `wait()`.
    """
    if dist.get_rank() not in ranks:
        return None
    check_gloo_group(len(ranks))
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout, options._threads = [_gloo_device()], _CONNECT_TIMEOUT, 2
    group = gloo(_own_connection(store), ranks.index(dist.get_rank()), len(ranks), options)
    group._set_default_timeout(timeout)
    return group


def new_nccl_group(store: Store, ranks: Sequence[int], timeout: timedelta) -> Any:
    """Like `new_gloo_group`. NCCL makes the communicator at the first collective."""
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout, options.global_ranks_in_group = timeout, list(ranks)
    return nccl(_own_connection(store), ranks.index(dist.get_rank()), len(ranks), options)


def interrupt_gloo(backend: Any) -> None:
    """Fails all that waits in a gloo group, now and later. Other backends are left alone.

    gloo cannot be aborted, but it closes all its connections when any wait times out.
    """
    if backend.name() != "gloo":
        return
    nothing = [torch.empty(1, device="cpu")]
    for peer in set(range(backend.size())) - {backend.rank()}:
        with contextlib.suppress(RuntimeError):
            backend.recv(nothing, peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _own_connection(store: Store) -> Store:
    """The same store, over a connection on which a group may wait for its members.

    A wait holds its connection. On the job's, it would deadlock with the job's own `new_group()`.
    """
    try:
        return store.clone()  # type: ignore[attr-defined, no-any-return]
    except (AttributeError, RuntimeError):  # an older torch, or a store that is written in Python
        return store


def _gloo_device() -> object:
    """Left to itself gloo takes the hostname's address, which on `hostNetwork` may be loopback."""
    gloo: Any = dist.ProcessGroupGloo
    allowed = interfaces_of_job("gloo")
    if allowed == []:
        raise DirectiveError("unfit: the job's settings leave gloo no network interface")
    if allowed:
        return gloo.create_device(interface=allowed[0].name)
    if address := address_towards_master():
        return gloo.create_device(hostname=address)
    return gloo.create_default_device()


def from_every_rank(
    own: T, device: torch.device, group: dist.ProcessGroup | None = None
) -> list[T]:
    everyone = [own] * dist.get_world_size(group)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dist.all_gather_object(everyone, own, group)
    return everyone


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    """How long the user allows for a transfer."""
    backend: Any = group._get_backend(device)
    timeout: timedelta = backend.options._timeout
    return timeout


def users_groups() -> list[Any]:
    return list(filter(is_users, list(distributed_c10d._world.pg_map)))


def is_destroyed(group: Any) -> bool:
    return group not in distributed_c10d._world.pg_map


def is_users(group: Any) -> bool:
    return not is_destroyed(group) and group.group_desc != OWN_GROUP
