"""A probe's short-lived communicators, on the links of NCCL's ring and trees."""

import itertools
import os
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from paceline.telemetry.probes import compare_links
from paceline.wire.directive import ProbeRequest
from paceline_lab.host import wait_until
from paceline_torch._measure.groups import group_for
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._plugins.routes import probe_nccl
from ranks import directive
from rerouting import Training, as_nodes, has_alarmed_the_watchdog

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

PROBE = ProbeRequest(time=7, links=True)


def test_a_nodes_gpus_measure_the_ring_and_the_trees_together(on_gpu):
    def work(rank):
        os.environ["GROUP_RANK"] = str(rank % 4)
        os.environ.pop("NCCL_ALGO", None)
        training = Training("ddp", "cuda")
        training.follow(directive(1, None, probe=PROBE))
        return training.worst_error

    assert max(on_gpu.run(work, ranks=6)) < 1e-12

    links = [records[-1].collectives.links for records in on_gpu.records()]
    by_peer = {link.peer: link for link in links[0]}
    assert {peer: (link.use, link.rails) for peer, link in by_peer.items()} == {
        1: ("ring", 2),
        2: ("tree", 1),
        3: ("ring", 1),
    }
    assert by_peer[2].step_bytes == round(by_peer[1].step_bytes / 4) > 0
    assert all(link.mbps > 0 and link.has_trees for own in links for link in own)
    assert [len(own) for own in links] == [3, 3, 3, 3, 0, 0]


def test_the_links_of_a_slow_node_read_far_below_the_others(on_gpu, emulated):
    if not emulated:
        pytest.skip("only the emulated NCCL is slow on request")

    def work(rank):
        as_nodes(rank)
        training = Training("ddp", "cuda")
        if rank == 1:
            os.environ["EMULATED_NCCL_LATENCY_S"] = "0.2"
        training.follow(directive(1, None, probe=PROBE))

    on_gpu.run(work, ranks=3)

    last = [records[-1] for records in on_gpu.records()]
    links = [(record.rank, link) for record in last for link in record.collectives.links]
    probe = compare_links(PROBE.time, links, node_of={})
    assert {link.ranks for link in probe.slow_links} == {(0, 1), (1, 2)}


def test_the_host_does_not_wait_between_the_operations_that_are_timed(on_gpu, emulated, tmp_path):
    """Rank 1 begins its first one only when rank 0 has queued two."""
    if not emulated:
        pytest.skip("a real NCCL holds the host at the first use of a protocol")
    queued, marks = tmp_path / "queued", itertools.count()

    def mark(device):
        if dist.get_rank() == 0 and next(marks) == 2:
            queued.touch()
        if dist.get_rank() == 1:
            wait_until("rank 0 has queued two", queued.exists)
        return TimingEvent(device)

    def work(rank):
        as_nodes(rank)
        training = Training("ddp", "cuda")
        probe_nccl.TimingEvent = mark
        training.follow(directive(1, None, probe=PROBE))

    on_gpu.run(work, ranks=2)

    assert all(records[-1].collectives.links for records in on_gpu.records())


def test_training_goes_on_when_one_rank_has_no_memory_for_the_probe(on_gpu):
    def work(rank):
        as_nodes(rank)
        training = Training("ddp", "cuda")
        if rank == 1:
            _, total_bytes = torch.cuda.mem_get_info()
            allowed_bytes = torch.cuda.memory_reserved() + 2**24
            torch.cuda.set_per_process_memory_fraction(allowed_bytes / total_bytes)
        training.follow(directive(1, None, probe=PROBE))
        assert not has_alarmed_the_watchdog()
        return training.worst_error

    assert max(on_gpu.run(work, ranks=2)) < 1e-12

    for records in on_gpu.records():
        assert "no memory to spare" in records[-1].collectives.obstacle
        assert not records[-1].collectives.links


def test_of_a_group_that_only_sends_and_receives_just_those_pairs_are_probed(on_gpu):
    def work(rank):
        as_nodes(rank)
        training, pipeline = Training("ddp", "cuda"), dist.new_group(group_desc="pipeline")
        activation = torch.ones(1, device="cuda")
        if rank > 0:
            dist.recv(activation, rank - 1, pipeline)
        if rank < 2:
            dist.send(activation, rank + 1, pipeline)
        request = replace(PROBE, groups=(group_for(pipeline).name,))
        training.follow(directive(1, None, probe=request))

    on_gpu.run(work, ranks=3)

    links = [records[-1].collectives.links for records in on_gpu.records()]
    assert [sorted(link.peer for link in own) for own in links] == [[1], [0, 2], [1]]
    assert all(link.use == "transfers" and link.mbps > 0 for own in links for link in own)
