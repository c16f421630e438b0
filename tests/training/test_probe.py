"""Which links a probe measures, and how it reads them."""

import random
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist

from paceline.wire.directive import ProbeRequest
from paceline.wire.links import rate_in_words
from paceline.wire.ring_order import ring_links, tree_links
from paceline_torch._plugins.routes.probe_nccl import MEASURED_MS, rate_by
from paceline_torch._plugins.routes.probe_rounds import collective_links, transfer_links
from ranks import directive
from rerouting import Training, as_nodes

PROBE = ProbeRequest(time=7, links=True)
MIB = 2**20


def rounds_needed(peers_by_rank):
    """Plays the probe: a link is measured once it is next at both its ends."""
    left, rounds = {rank: list(peers) for rank, peers in peers_by_rank.items()}, 0
    while any(left.values()):
        ready = [rank for rank, peers in left.items() if peers and left[peers[0]][:1] == [rank]]
        assert ready, "the ranks wait for one another"
        for rank in ready:
            left[rank].pop(0)
        rounds += 1
    return rounds


@pytest.mark.parametrize("count", [2, 3, 4, 5, 13, 16, 65, 512])
@pytest.mark.parametrize(("trees", "most_rounds"), [(False, 3), (True, 7)])
def test_every_link_is_measured_in_a_few_rounds_whatever_the_size(count, trees, most_rounds):
    nodes = [[rank] for rank in range(count)]

    peers = {
        rank: [ends.theirs[0] for ends in collective_links(nodes, rank, trees)]
        for rank in range(count)
    }

    measured = {(rank, peer) for rank in peers for peer in peers[rank] if rank < peer}
    assert measured == {*ring_links(count), *(tree_links(count) if trees else ())}
    assert rounds_needed(peers) <= most_rounds
    assert max(map(len, peers.values())) <= 6


@pytest.mark.parametrize("stride", [1, 8])
def test_a_looped_pipeline_of_any_length_takes_at_most_three_rounds(stride):
    stages = range(3, 3 + 64 * stride, stride)
    neighbours = defaultdict(list)
    for a, b in zip(stages, [*stages[1:], stages[0]], strict=True):
        neighbours[a].append(b)
        neighbours[b].append(a)

    peers = {
        rank: [ends.theirs[0] for ends in transfer_links(rank, own)]
        for rank, own in neighbours.items()
    }

    assert rounds_needed(peers) <= 3


class ModelledLink:
    """Two ranks' all-gathers. Each size connects at its first use, and hosts are late at times."""

    def __init__(self, mbps, late_share):
        self.mbps, self._late_share, self._dice = mbps, late_share, random.Random(0)
        self.ms_by_size = defaultdict(list)

    def __call__(self, part_bytes, repeats):
        times = self.ms_by_size[part_bytes]
        for _ in range(repeats):
            connecting_ms = 0 if times else 200
            late_ms = self._dice.uniform(0.6, 5) if self._dice.random() < self._late_share else 0
            times.append(0.02 + 8e-3 * part_bytes / self.mbps + connecting_ms + late_ms)
        return times[-repeats:]


@pytest.mark.parametrize("mbps", [20, 10_000, 100_000, 400_000])
def test_nccls_rate_holds_though_connecting_takes_long_and_hosts_are_late(mbps):
    link = ModelledLink(mbps, late_share=0.2)

    rate = rate_by(link, ranks=2, most_part_bytes=16 * MIB)

    assert rate.mbps == pytest.approx(mbps, rel=0.1)
    assert rate.is_limited
    _connecting, *repeated_ms = link.ms_by_size[max(link.ms_by_size)]
    assert MEASURED_MS <= sum(repeated_ms) < 5 * MEASURED_MS


def test_a_host_that_is_mostly_late_does_not_pass_for_a_slow_link():
    rate = rate_by(ModelledLink(400_000, late_share=0.7), ranks=2, most_part_bytes=16 * MIB)
    assert not rate.is_limited


@pytest.mark.parametrize(
    ("mbps", "words"),
    [(0.4321, "0.432 Mbit/s"), (20.04, "20 Mbit/s"), (999.9, "1 Gbit/s"), (387_654, "388 Gbit/s")],
)
def test_rates_are_stated_to_three_digits(mbps, words):
    assert rate_in_words(mbps) == words


def test_a_groups_transfers_are_probed_too_and_the_pause_is_in_no_steps_time(gang):
    def work(rank):
        as_nodes(rank)
        training = Training("ddp")
        if rank == 0:
            dist.send(torch.ones(1), 2)
        elif rank == 2:
            dist.recv(torch.ones(1), 0)
        elif rank == 1:  # the other end does not know whom it has heard from
            dist.send(torch.ones(1), 3)
        else:
            dist.recv(torch.ones(1))
        training.follow(directive(1, None, probe=PROBE))

    gang.run(work, ranks=4)

    links = [records[-1].collectives.links for records in gang.records()]
    assert [sorted((link.use, link.peer) for link in own) for own in links] == [
        [("ring", 1), ("ring", 3), ("transfers", 2)],
        [("ring", 0), ("ring", 2)],
        [("ring", 1), ("ring", 3), ("transfers", 0)],
        [("ring", 0), ("ring", 2)],
    ]
    assert all(link.group == "world" and link.connections for own in links for link in own)
    steps = gang.steps()
    probed_at = steps[-1].directive.since_step
    assert [step.number for step in steps] == [
        number for number in range(1, steps[-1].number + 1) if number != probed_at
    ]
