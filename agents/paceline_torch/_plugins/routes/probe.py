"""Measures the links of a group's ring, a pair of nodes at a time, while training stands still.

Many connections are used, so that one slow path among many does not pass for a slow link.
"""

import mmap
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from statistics import median
from typing import Any, NamedTuple

import torch
from torch._C._distributed_c10d import Store

from paceline.wire.directive import DirectiveError
from paceline.wire.links import Link
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._c10d import new_nccl_group
from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes import communicator
from paceline_torch._transport.interfaces import Interface, pair_up, usable_interfaces
from paceline_torch._transport.receiver import Receiver
from paceline_torch._transport.sender import Sender
from paceline_torch._transport.sockets import Offer, Work

ROUND_S, _WARM_UP_S = 0.2, 0.04
_FILLER_BYTES, _FILLERS = 2**24, 64
_NCCL_BYTES = 2**24
_LIMITED_S, _STUCK_S, _FAR_SLOWER = 0.65 * ROUND_S, 0.4 * ROUND_S, 0.25


class _Rate(NamedTuple):
    mbps: float
    is_limited: bool = True
    is_troubled: bool = False


class _Stream(NamedTuple):
    interfaces: Sequence[Interface]
    offer: Offer


class _Pairing(NamedTuple):
    peer: int
    streams: list[_Stream]
    """Over the job's own interface, and then over all, if there are more."""
    store: Store
    rails: int


class Probe:
    def __init__(
        self, group: Group, nodes: Sequence[Sequence[int]], device: torch.device, ballot: Ballot
    ) -> None:
        """All of the group's ranks prepare at once. `nodes` has their global ranks."""
        self._group, self._nodes, self._device = group, len(nodes), device
        self._is_nccl, self._rank = group.backend(device) == "nccl", ballot.rank
        self._interfaces = usable_interfaces(group.backend(device))
        if not self._interfaces:
            raise DirectiveError(f"unfit: the settings of rank {self._rank} leave it no interface")
        self.failure = ""
        """Why a link could not be measured."""
        self._filler = memoryview(mmap.mmap(-1, _FILLER_BYTES))
        with ExitStack() as self._opened:
            self._rounds = [
                ends and self._pair(ends, ballot) for ends in _rounds(nodes, ballot.rank)
            ]
            self._opened = self._opened.pop_all()

    def run(self, step_bytes: int) -> Iterator[Link]:
        for pairing in self._rounds:
            if not pairing:
                time.sleep(ROUND_S)
                continue
            own, *others = [self._over_tcp(stream) for stream in pairing.streams] or [_Rate(0)]
            multipath_mbps = others[0].mbps if others else own.mbps
            if multipath_mbps and not own.mbps:  # its own interface is dead, and another is not
                own = _Rate(0, is_limited=True, is_troubled=True)
            if self._is_nccl:
                try:
                    own = _Rate(self._over_nccl(pairing) * pairing.rails, True, own.is_troubled)
                except communicator.CannotStart as error:  # which says nothing about the link
                    self.failure = str(error)
                    continue
            yield Link(
                peer=pairing.peer,
                ring_nodes=self._nodes,
                step_bytes=step_bytes,
                mbps=round(own.mbps, 1),
                multipath_mbps=round(multipath_mbps, 1) if pairing.streams else None,
                is_limited=own.is_limited,
                is_troubled=own.is_troubled,
            )

    def close(self) -> None:
        """Frees the sockets and the memory. The peers must have measured too by now."""
        self._opened.close()
        self._rounds, self._filler = [], memoryview(b"")

    def _pair(self, ends: Sequence[Sequence[int]], ballot: Ballot) -> _Pairing | None:
        """NCCL uses every GPU's NIC. TCP leaves a node by its first rank."""
        own, theirs = ends
        rails, rail = min(map(len, ends)), own.index(self._rank)
        if rail >= (rails if self._is_nccl else 1):
            return None
        peer, key = theirs[rail], f"probe/{self._group.name}"
        store = ballot.store(f"{key}/{sorted((self._rank, peer))}")
        streams, interfaces, filler = list[_Stream](), self._interfaces, self._filler
        for number, used in enumerate(() if rail else (interfaces[:1], interfaces)):
            receiver = Receiver(key, used, _FILLERS, lambda _: filler, lambda: None)
            self._opened.callback(receiver.abort)
            offer = Offer.decode(ballot.swap(f"{key}/{number}", peer, receiver.offer.encode()))
            if not streams or len(pair_up(used, [each for each, _ in offer.listeners])) > 1:
                streams.append(_Stream(used, offer))
        return _Pairing(peer, streams, store, rails)

    def _over_tcp(self, stream: _Stream) -> _Rate:
        sender = Sender("a probe", stream.interfaces, stream.offer, _FILLERS)
        for _ in range(_FILLERS):
            sender.post(self._filler)
        time.sleep(_WARM_UP_S)
        began, before = time.monotonic(), sender.scheduler.delivered_bytes
        time.sleep(ROUND_S - _WARM_UP_S)
        mbps = 8e-6 * (sender.scheduler.delivered_bytes - before) / (time.monotonic() - began)
        sender.abort()
        return _Rate(mbps, is_limited(sender.work_done), is_troubled(sender.work_done))

    def _over_nccl(self, pairing: _Pairing) -> float:
        """The link's rate in Mbit/s. An all-reduce of two ranks sends its size each way."""
        ranks, timeout = sorted((self._rank, pairing.peer)), self._group.timeout(self._device)
        backend: Any = new_nccl_group(pairing.store, ranks, timeout)
        communicator.start(backend, self._device, pairing.store, timeout)
        values = torch.zeros(_NCCL_BYTES, dtype=torch.uint8, device=self._device)
        for part in values[: _NCCL_BYTES // 8], values:  # the first makes the connections
            began = time.monotonic()
            backend.allreduce([part]).wait()
            torch.cuda.synchronize(self._device)
        mbps = 8e-6 * _NCCL_BYTES / (time.monotonic() - began)
        communicator.free(backend)
        return mbps


def is_limited(connections: Sequence[Work]) -> bool:
    """A rank that is short of CPU sends slowly too, but then its connections lie idle."""
    return bool(connections) and median(each.busy_s for each in connections) > _LIMITED_S


def is_troubled(connections: Sequence[Work]) -> bool:
    """Whether several have been busy for long, and far slower than the usual one."""
    rates = [each.acknowledged_bytes / each.busy_s for each in connections if each.busy_s]
    least = _FAR_SLOWER * median(rates or [0])
    stuck = (each for each in connections if each.busy_s > _STUCK_S)
    return sum(each.acknowledged_bytes < least * each.busy_s for each in stuck) > 1


def _rounds(nodes: Sequence[Sequence[int]], rank: int) -> list[tuple[Sequence[int], ...]]:
    """For each round, this rank's node and its partner, if any. An odd ring needs three rounds."""
    count = len(nodes)
    rounds: list[tuple[Sequence[int], ...]] = [()] * (1 if count == 2 else 2 + count % 2)
    for link in range(1 if count == 2 else count):
        a, b = nodes[link], nodes[(link + 1) % count]
        if rank in a or rank in b:
            rounds[2 if count % 2 and link == count - 1 else link % 2] = (
                (a, b) if rank in a else (b, a)
            )
    return rounds
