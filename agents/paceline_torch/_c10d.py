"""Process groups: Paceline's own, and what it needs to know of the user's from private API."""

import contextlib
from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import BarrierOptions, Store
from torch.distributed import distributed_c10d

from paceline.wire.directive import DirectiveError
from paceline_torch._agreement.rendezvous import Rendezvous
from paceline_torch._descriptors import check_descriptors
from paceline_torch._transport.interfaces import address_towards_master, interfaces_of_job

T = TypeVar("T")

MOST_GLOO_RANKS = 256
"""The limit on a gloo group in which every pair of ranks is connected."""

_CONNECT_TIMEOUT = timedelta(minutes=1)
_UNUSED_TAG, _GREETING_TAG = 2**31 - 1, 2**31 - 2


def can_choose_gloo_peers() -> bool:
    """Whether gloo can leave pairs of ranks unconnected, as it can from torch 2.8 on."""
    gloo: Any = dist.ProcessGroupGloo
    return "lazy_init" in (gloo.create_device.__doc__ or "")


def check_gloo_group(ranks: int, peers: int | None = None) -> None:
    """Raises DirectiveError if a gloo group of that size would cost the job too much.

    Args:
        peers: How many other ranks this one needs to reach, if not all.
    """
    if peers is not None and can_choose_gloo_peers():
        check_descriptors(peers)
    elif ranks > MOST_GLOO_RANKS:
        raise DirectiveError(
            f"unfit: it needs a gloo group of {ranks} ranks, and the limit is {MOST_GLOO_RANKS}"
        )
    else:
        check_descriptors(ranks)


def ring_neighbours(ranks: Sequence[int], rank: int) -> set[int]:
    """The peers with which gloo does an all-reduce, an all-gather or a reduce-scatter."""
    position = ranks.index(rank)
    return {ranks[position - 1], ranks[(position + 1) % len(ranks)]} - {rank}


def new_gloo_group(
    store: Store,
    ranks: Sequence[int],
    timeout: timedelta,
    peers: Collection[int] | None = None,
    *,
    for_jobs_transfers: bool = False,
) -> Any:
    """Its ring runs in the order given. Only members take part, and the others get None.

    It bypasses `new_group`, which under `device_id=` makes the others split NCCL's communicator,
    and wait there for the members for ever.

    All its connections are made before it returns, and its keys have left the store by then. A pair
    that gloo connected at its first use would need the store in the middle of a step, would block
    in a send that should not, and would not notice that the peer has died.

    Args:
        timeout: gloo applies it to collectives only. A transfer must be given it in `wait()`.
        peers: The only ranks that this one will talk to, each of which must name this one too.
            Where torch allows it no other is connected, and an operation that needs one fails.
        for_jobs_transfers: A plain `wait()` has the time-out with which the group has connected.
            So that is then `timeout` too, and the caller must limit the time to connect.
    """
    if dist.get_rank() not in ranks:
        return None
    check_gloo_group(len(ranks), None if peers is None else len(peers))
    is_sparse = peers is not None and can_choose_gloo_peers()
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [_gloo_device(is_lazy=is_sparse)]
    options._timeout = timeout if for_jobs_transfers else _CONNECT_TIMEOUT
    options._threads = 2

    rendezvous = Rendezvous(store, len(ranks), _CONNECT_TIMEOUT)
    try:
        group = gloo(rendezvous, ranks.index(dist.get_rank()), len(ranks), options)
        if is_sparse:
            _greet(group, [ranks.index(peer) for peer in peers or ()])
        else:
            _meet(group)
    finally:
        rendezvous.delete_own_keys()
    group._set_default_timeout(timeout)
    return group


def _meet(group: Any) -> None:
    """Returns when every member has connected, and so needs no more addresses."""
    options = BarrierOptions()
    options.timeout = _CONNECT_TIMEOUT
    group.barrier(options).wait()


def _greet(group: Any, peers: Collection[int]) -> None:
    """Connects to each of these members of a lazy group, by trading a message with it."""

    def turn(peer: int) -> tuple[int, int, int]:
        """A rank may block until its peer comes, so all take the pairs in one order.

        The pairs of even ranks go first. Otherwise a ring would connect one link after another.
        """
        lower, higher = sorted((group.rank(), peer))
        return lower % 2, lower, higher

    for peer in sorted(peers, key=turn):
        ours, theirs = torch.zeros(1, device="cpu"), torch.zeros(1, device="cpu")
        arrival = group.recv([theirs], peer, _GREETING_TAG)
        departure = group.send([ours], peer, _GREETING_TAG)
        arrival.wait(_CONNECT_TIMEOUT)
        departure.wait(_CONNECT_TIMEOUT)


def new_nccl_group(store: Store, ranks: Sequence[int], timeout: timedelta, like: Any) -> Any:
    """Like `new_gloo_group`. NCCL makes the communicator at the first collective.

    Args:
        like: The backend whose settings it keeps, such as its traffic class and its network.
    """
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options(like.options.is_high_priority_stream)
    options._timeout, options.global_ranks_in_group = timeout, list(ranks)
    options.config = like.options.config
    return nccl(_own_connection(store), ranks.index(dist.get_rank()), len(ranks), options)


def delete_nccl_keys(store: Store, backend: Any) -> None:
    """Call it on all members, once all have started the group's first communicator.

    torch has passed NCCL's id under the communicator's number. A large group has an id for each of
    several roots, which are fewer than its members.
    """
    with contextlib.suppress(RuntimeError):  # the store has gone, or cannot delete
        store.delete_key(f"UniqueNCCLID:{backend.rank()}")
        if backend.rank() == 0:
            store.delete_key("0")


def interrupt_gloo(backend: Any) -> None:
    """Fails all that waits in a gloo group, now and later. Other backends are left alone.

    gloo cannot be aborted, but it closes all its connections when any wait times out.
    """
    if backend.name() != "gloo":
        return
    nothing = [torch.empty(1, device="cpu")]
    others = set(range(backend.size())) - {backend.rank()}
    # The nearest first: in a lazy group of the job's, a pair that is not yet connected would block.
    for peer in sorted(others, key=lambda other: abs(other - backend.rank())):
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


def _gloo_device(*, is_lazy: bool = False) -> object:
    """Left to itself gloo takes the hostname's address, which on `hostNetwork` may be loopback."""
    gloo: Any = dist.ProcessGroupGloo
    # It is always stated, or the job's TORCH_GLOO_LAZY_INIT would decide.
    laziness = {"lazy_init": is_lazy} if can_choose_gloo_peers() else {}
    allowed = interfaces_of_job("gloo")
    if allowed == []:
        raise DirectiveError("unfit: the job's settings leave gloo no network interface")
    if allowed:
        return gloo.create_device(interface=allowed[0].name, **laziness)
    if address := address_towards_master():
        return gloo.create_device(hostname=address, **laziness)
    return gloo.create_default_device(**laziness)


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
    return list(distributed_c10d._world.pg_map)


def is_destroyed(group: Any) -> bool:
    return group not in distributed_c10d._world.pg_map


def is_coalescing(group: Any) -> bool:
    """Whether the group's calls are being gathered into a batch."""
    return group in distributed_c10d._world.pg_coalesce_state
