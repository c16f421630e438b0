"""Measures the links that one process group uses between nodes, while training stands still.

It needs only the group's members, and so serves any framework. A rank has at most two links in
the ring, four more in NCCL's trees, and four for transfers, whatever the size of the job.
"""

import mmap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch._C._distributed_c10d import Store

from paceline.wire.directive import DirectiveError
from paceline.wire.links import Link, rounded_rate
from paceline_torch._agreement.ballot import ABSENT, ANSWER_S, Ballot
from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes import probe_nccl
from paceline_torch._plugins.routes.communicator import CannotStart
from paceline_torch._plugins.routes.probe_rounds import Ends, collective_links, transfer_links
from paceline_torch._plugins.routes.probe_tcp import FILLER_BYTES, TcpGauge, TcpRate
from paceline_torch._plugins.routes.selection import uses_trees
from paceline_torch._transport.interfaces import usable_interfaces
from paceline_torch._transport.sockets import Offer

_MOST_TRANSFER_PEERS = 4
_SHARE_OF_THE_RINGS_BYTES = {"ring": 1.0, "tree": 0.25, "transfers": 0.0}
"""A ring sends an all-reduce's bytes twice over each link, and each tree sends half of them."""
_NOT_MEASURED = TcpRate(mbps=0.0, is_limited=False, connections=0, slow_connections=0)


@dataclass
class _Pairing:
    """What is ready for measuring one link."""

    ends: Ends
    key: str
    """The same at both ends."""
    store: Store
    gauges: list[TcpGauge] = field(default_factory=list)
    """One over the job's own interface. For a link of the ring, then one over all interfaces."""
    offers: list[Offer] = field(default_factory=list)
    """Where the peer's gauges listen."""

    @property
    def peer(self) -> int:
        return self.ends.theirs[0]


class Probe:
    def __init__(
        self, group: Group, nodes: Sequence[Sequence[int]], device: torch.device, ballot: Ballot
    ) -> None:
        """All of the group's ranks prepare at once. `nodes` has their global ranks."""
        self._group, self._node_count, self._device = group, len(nodes), device
        self._backend, self._rank = group.backend(device), ballot.rank
        self._has_trees = uses_trees(group, device)
        self._interfaces = usable_interfaces(self._backend)
        if not self._interfaces:
            raise DirectiveError(f"unfit: the settings of rank {self._rank} leave it no interface")
        self.failure = ""
        """Why a link could not be measured."""
        self._filler = memoryview(mmap.mmap(-1, FILLER_BYTES))
        with ExitStack() as self._opened:
            self._pairings = [self._listen(ends, ballot) for ends in self._links(nodes, ballot)]
            for pairing in self._pairings:
                _hear_offers(pairing, ballot)
            self._opened = self._opened.pop_all()

    def run(self, step_bytes: int) -> Iterator[Link]:
        """Measures each link. `step_bytes` is what the group sends round its ring in a step."""
        # NCCL comes last, since its starts take uneven times, and the two ends would drift apart.
        over_tcp = [self._over_tcp(pairing) for pairing in self._pairings]
        for pairing, rates in zip(self._pairings, over_tcp, strict=True):
            link = self._link(pairing.ends, step_bytes, rates)
            if self._backend == "nccl":
                try:
                    mbps, is_limited = self._over_nccl(pairing)
                except CannotStart as error:  # which says nothing about the link
                    self.failure = str(error)
                    continue
                link = link._replace(mbps=rounded_rate(mbps), is_limited=is_limited, slow_mbps=0.0)
            if self._rank == pairing.ends.own[0]:
                yield link

    def close(self) -> None:
        """Frees the sockets and the memory. The peers must have measured too by now."""
        self._opened.close()
        self._pairings, self._filler = [], memoryview(b"")

    def _links(self, nodes: Sequence[Sequence[int]], ballot: Ballot) -> list[Ends]:
        """Those that this rank helps to measure. NCCL takes all of a node's ranks, and TCP one."""
        group, is_nccl = self._group, self._backend == "nccl"
        own_node = next(ranks for ranks in nodes if self._rank in ranks)
        links = transfer_links(self._rank, self._transfer_peers(own_node, ballot))
        uses_ring = ballot.decide(f"probe/{group.name}/ring", str(group.has_collectives))
        if uses_ring != str(True) or not (is_nccl or self._rank == own_node[0]):
            return links
        return [*collective_links(nodes, self._rank, self._has_trees), *links]

    def _transfer_peers(self, own_node: Sequence[int], ballot: Ballot) -> list[int]:
        """The ranks on other nodes with which this one trades most, if they count it in too."""
        group, members = self._group, self._group.members
        transfers = Counter[int]()
        for (sender, receiver), begun in dict(group.transfers).items():
            peer = members[receiver if sender == group.position else sender]
            if peer not in own_node:
                transfers[peer] += begun
        peers = [peer for peer, _ in transfers.most_common(_MOST_TRANSFER_PEERS)]

        key = f"probe/{group.name}/peers"
        ballot.write(f"{key}/{self._rank}", " ".join(map(str, peers)) or "none")

        def counts_this_rank(peer: int) -> bool:
            if (theirs := ballot.poll(f"{key}/{peer}", ANSWER_S)) is None:
                raise DirectiveError(f"{ABSENT} rank {peer} did not answer in time")
            return str(self._rank) in theirs.split()

        return list(filter(counts_this_rank, peers))

    def _listen(self, ends: Ends, ballot: Ballot) -> _Pairing:
        """Opens this end's gauges, and tells the peer of them. Only NCCL measures a tree's link."""
        low, high = sorted((ends.own[0], ends.theirs[0]))
        key = f"probe/{self._group.name}/{ends.use}/{low}-{high}"
        pairing = _Pairing(ends, key, ballot.store(key))
        if self._rank != ends.own[0] or ends.use == "tree":
            return pairing
        choices = [self._interfaces[:1]]
        if ends.use == "ring":
            choices.append(self._interfaces)
        for interfaces in choices:
            gauge = TcpGauge(interfaces, self._filler)
            self._opened.callback(gauge.close)
            pairing.gauges.append(gauge)
        ballot.tell(key, pairing.peer, "\n".join(gauge.offer.encode() for gauge in pairing.gauges))
        return pairing

    def _over_tcp(self, pairing: _Pairing) -> list[TcpRate]:
        """By the job's own interface, and then by all, if either end has more."""
        goes_first, rates = self._rank < pairing.peer, list[TcpRate]()
        for gauge, offer in zip(pairing.gauges, pairing.offers, strict=True):
            if not rates or len(gauge.offer.listeners) > 1 or len(offer.listeners) > 1:
                rates.append(gauge.measure(offer, goes_first))
        return rates

    def _over_nccl(self, pairing: _Pairing) -> probe_nccl.NcclRate:
        first_end, second_end = sorted((list(pairing.ends.own), list(pairing.ends.theirs)))
        ranks, device = first_end + second_end, self._device
        timeout, like = self._group.timeout(device), self._group.own._get_backend(device)
        return probe_nccl.measure_link(ranks, device, pairing.store, timeout, like)

    def _link(self, ends: Ends, step_bytes: int, rates: Sequence[TcpRate]) -> Link:
        """The link as TCP has found it."""
        own, by_all = (rates[0], rates[-1]) if rates else (_NOT_MEASURED, _NOT_MEASURED)
        is_own_interface_dead = by_all.mbps > 0 and not own.mbps
        return Link(
            peer=ends.theirs[0],
            ring_nodes=self._node_count,
            step_bytes=round(step_bytes * _SHARE_OF_THE_RINGS_BYTES[ends.use]),
            mbps=rounded_rate(own.mbps),
            multipath_mbps=rounded_rate(by_all.mbps) if ends.use == "ring" else None,
            is_limited=own.is_limited or is_own_interface_dead,
            is_troubled=own.is_troubled or is_own_interface_dead,
            group=self._group.name,
            use=ends.use,
            backend=self._backend,
            rails=min(len(ends.own), len(ends.theirs)) if self._backend == "nccl" else 1,
            connections=own.connections,
            slow_connections=own.slow_connections,
            slow_mbps=rounded_rate(own.slow_mbps),
            has_trees=self._has_trees,
        )


def _hear_offers(pairing: _Pairing, ballot: Ballot) -> None:
    if pairing.gauges:
        lines = ballot.hear(pairing.key, pairing.peer).splitlines()
        pairing.offers = [Offer.decode(line) for line in lines]
