"""What only NCCL can do to a route: a communicator that does not start, or that must be ended."""

import os

import pytest
import torch
import torch.distributed as dist

from paceline.wire.directive import ProbeRequest
from ranks import directive
from rerouting import Training, as_nodes

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(200)]

RING, PROBE = {"avoided_links": ((1, 2),)}, {"probe": ProbeRequest(time=1, links=True)}


@pytest.mark.parametrize("asked", [RING, PROBE], ids=["ring", "probe"])
def test_training_goes_on_when_one_rank_cannot_start_a_communicator(on_gpu, emulated, asked):
    if not emulated:
        pytest.skip("only the emulated NCCL fails on request")

    def work(rank):
        as_nodes(rank)
        training = Training("ddp", "cuda")
        if rank == 1:
            os.environ["EMULATED_NCCL_INIT_FAILS"] = "1"
        training.follow(directive(1, None, **asked))
        return training.worst_error

    assert max(on_gpu.run(work, ranks=4)) < 1e-12

    for records in on_gpu.records()[:3]:
        record = records[-1].collectives
        assert "could not start another communicator" in record.obstacle
        assert not record.avoided_links
        assert 1 not in [link.peer for link in record.links]


@pytest.mark.parametrize("asked", [RING, {"multipath": True}], ids=["ring", "multipath"])
def test_a_route_ends_when_the_job_turns_deterministic(on_gpu, asked):
    def work(rank):
        as_nodes(rank)
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        training = Training("ddp", "cuda")
        training.follow(directive(1, None, **asked))
        assert not training.own_collectives_in_a_step()
        torch.use_deterministic_algorithms(True)
        assert training.own_collectives_in_a_step()
        training.run(2)
        return training.worst_error, training.routes

    for error, routes in on_gpu.run(work, ranks=4):
        assert error < 1e-12
        assert routes == []


@pytest.mark.parametrize("asked", [RING, {"multipath": True}], ids=["ring", "multipath"])
def test_a_job_destroys_its_group_under_a_route_and_makes_another(on_gpu, asked):
    def work(rank):
        as_nodes(rank)
        training = Training("ddp", "cuda")
        training.follow(directive(1, None, **asked))
        assert training.routes
        dist.destroy_process_group()
        store = dist.FileStore(str(on_gpu.folder / "second"), 4)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=4)
        return max(training.worst_error, Training("ddp", "cuda").worst_error)

    assert max(on_gpu.run(work, ranks=4)) < 1e-12
