"""Communicators that fail their trials, and must be gone before torch's watchdog sees an error."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from drawing import SLOW_MS, Paths, asking, build, follow
from paceline.wire.directive import ProbeRequest
from paceline_torch._measure.groups import group_for
from paceline_torch._plugins.routes import probe_nccl
from paceline_torch._plugins.routes.communicator import CannotStart
from paceline_torch._plugins.routes.connections import Connections
from ranks import directive
from rerouting import Training, as_nodes, has_alarmed_the_watchdog

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

NO_ANSWER = "a peer did not answer"


@pytest.fixture
def only_emulated(emulated):
    if not emulated:
        pytest.skip("only the emulated NCCL fails on request")


def draw_dead_paths(rank):
    os.environ["NCCL_IB_TIMEOUT"] = "18"  # the retries last 7.5 s
    if rank == 1:
        os.environ["EMULATED_NCCL_DEAD_PATH"] = "1"


@pytest.mark.parametrize(
    "asked",
    [{"probe": ProbeRequest(time=7, links=True)}, {"avoided_links": ((0, 1),)}],
    ids=["probe", "ring"],
)
def test_training_goes_on_when_a_new_communicator_takes_a_dead_path(on_gpu, only_emulated, asked):
    def work(rank):
        as_nodes(rank)
        training = Training("ddp", "cuda")
        draw_dead_paths(rank)
        training.follow(directive(1, None, **asked))
        return training.worst_error, has_alarmed_the_watchdog()

    for error, is_alarmed in on_gpu.run(work, ranks=4):
        assert not is_alarmed
        assert error < 1e-12

    assert NO_ANSWER in on_gpu.records()[1][-1].collectives.obstacle


def test_training_goes_on_when_a_candidate_takes_a_dead_path(on_gpu, only_emulated):
    def work(rank):
        training = build("ddp", "cuda")
        Paths(SLOW_MS)
        draw_dead_paths(rank)
        follow(training, asking(1))
        return training.worst_error, has_alarmed_the_watchdog()

    for error, is_alarmed in on_gpu.run(work, ranks=3):
        assert not is_alarmed
        assert error < 1e-12

    for records in on_gpu.records():
        assert NO_ANSWER in records[-1].collectives.reconnect.obstacle


def test_training_goes_on_when_a_probes_connections_are_reset(on_gpu):
    """NCCL reports that at once, to the ranks that wait on those connections."""

    def hang_up(backend, *_):
        backend.abort()
        time.sleep(3)
        raise RuntimeError("reset")

    def work(rank):
        as_nodes(rank)
        training = Training("ddp", "cuda")
        if rank == 1:
            probe_nccl._time_gathers = hang_up
        training.follow(directive(1, None, probe=ProbeRequest(time=7, links=True)))
        return training.worst_error, has_alarmed_the_watchdog()

    for error, is_alarmed in on_gpu.run(work, ranks=2):
        assert not is_alarmed
        assert error < 1e-12

    for records in on_gpu.records():
        assert "could not measure a link" in records[-1].collectives.obstacle


def test_a_rank_that_fails_does_not_cut_off_the_peers_that_wait_for_it(on_gpu):
    """It fails late, when its peers ask the store for the outcome only now and then."""

    def work(rank):
        device = torch.device("cuda", 0)
        store = dist.PrefixStore("trial", dist.distributed_c10d._get_default_store())
        connections = Connections(group_for(dist.group.WORLD), device, store)
        connections.start()

        def sum_ones():
            if rank == 1:
                time.sleep(3)
                raise RuntimeError("wrong values")
            connections.backend.allreduce([torch.ones(1, device=device)]).wait()

        with pytest.raises(CannotStart, match="wrong values"):
            connections.try_out(sum_ones)
        dist.barrier()
        return has_alarmed_the_watchdog()

    assert not any(on_gpu.run(work, ranks=4))
