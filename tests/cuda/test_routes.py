"""What only NCCL can do to a route: a communicator that does not start, or that must be ended."""

import os
from datetime import timedelta
from itertools import groupby

import pytest
import torch
import torch.distributed as dist

from paceline.wire.directive import TIMED_STEPS, ProbeRequest, Reduction
from paceline_lab.host import wait_until
from paceline_torch._measure.groups import group_for
from paceline_torch._plugins.routes.reduction.collnet import InSwitches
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


def test_a_new_communicator_keeps_the_old_ones_settings(on_gpu):
    def work(rank):
        as_nodes(rank)
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.traffic_class, options.config.max_ctas = 106, 4
        group = dist.new_group(pg_options=options, timeout=timedelta(seconds=77))
        training = Training("ddp", "cuda", group)
        training.follow(directive(1, None, groups=(group_for(group).name,), **RING))
        (route,) = training.routes
        kept = route.connections.backend.options
        config = kept.config
        return kept.is_high_priority_stream, config.traffic_class, config.max_ctas, kept._timeout

    assert on_gpu.run(work, ranks=4) == [(True, 106, 4, timedelta(seconds=77))] * 4


def test_four_nodes_have_no_order_that_keeps_a_pair_out_of_nccls_trees(on_gpu):
    def work(rank):
        as_nodes(rank)
        del os.environ["NCCL_ALGO"]
        Training("ddp", "cuda").follow(directive(1, None, **RING))

    on_gpu.run(work, ranks=4)

    assert "no order of process group" in on_gpu.steps()[-1].directive.refusal.reason


def test_a_group_whose_communicator_another_library_holds_is_declined_by_name(on_gpu):
    def work(rank):
        as_nodes(rank)
        training = Training("ddp", "cuda")
        if rank == 2:
            dist.group.WORLD._get_backend(torch.device("cuda"))._comm_ptr()
        training.follow(directive(1, None, **RING))
        return training.routes

    assert on_gpu.run(work, ranks=4) == [[]] * 4

    last = on_gpu.steps()[-1]
    assert "process group world cannot move: another library" in last.directive.refusal.reason
    assert [name for name, _ in last.collectives.unmovable] == ["world"]


def test_aborting_the_group_ends_a_collective_that_waits_on_its_route(on_gpu):
    on_gpu.meet_at_the_end = False

    def work(rank):
        as_nodes(rank)
        Training("ddp", "cuda").follow(directive(1, None, **RING))
        dist.barrier()
        if rank:
            wait_until("rank 0 is free", (on_gpu.folder / "free").exists, period_s=0.05)
            return
        dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)  # no peer joins in
        dist.distributed_c10d._abort_process_group()
        torch.cuda.synchronize()
        (on_gpu.folder / "free").touch()

    on_gpu.run(work, ranks=4)


@pytest.mark.parametrize("parallel", ["ddp", "hooked ddp", "hsdp"])
def test_collnet_needs_no_code_and_tries_the_ring_now_and_then(on_gpu, emulated, parallel):
    if not emulated:
        pytest.skip("the emulated NCCL stands in for switches that sum")

    def work(rank):
        as_nodes(rank)
        training = Training(parallel, "cuda", dtype=torch.float32)
        training.follow(directive(1, None, probe=ProbeRequest(time=1, buckets=True)))
        training.run(TIMED_STEPS)
        training.follow(directive(2, None, reduction=Reduction(mode="collnet")))
        proven = [route._proven for route in training.routes]
        training.run(8)
        assert os.environ["NCCL_ALGO"] == "Ring"
        return training.worst_error, proven

    for error, proven in on_gpu.run(work, ranks=4):
        assert error < 1e-5
        assert proven
        assert all((torch.float32, dist.ReduceOp.SUM) in kinds for kinds in proven)

    timed = [step.reduction for step in on_gpu.steps() if step.reduction]
    ways = [way for way, _ in groupby((each.mode, each.trial) for each in timed)]
    assert ways == [("ring", False), ("collnet", False), ("collnet", True), ("collnet", False)]
    assert all(each.has_collnet and each.is_ddp == (parallel == "ddp") for each in timed)


def test_a_failed_proof_of_collnet_leaves_the_job_on_its_ring(on_gpu, monkeypatch):
    def no_algorithm(*_):
        raise dist.DistBackendError("no algorithm/protocol available for function AllReduce")

    monkeypatch.setattr(InSwitches, "_try", no_algorithm)

    def work(rank):
        as_nodes(rank)
        training = Training("ddp", "cuda", dtype=torch.float32)
        training.follow(directive(1, None, reduction=Reduction(mode="collnet")))
        assert training.own_collectives_in_a_step()
        return training.worst_error

    assert max(on_gpu.run(work, ranks=4)) < 1e-5

    last = on_gpu.steps()[-1]
    assert last.reduction.lost
    assert "NCCL cannot run CollNet here" in last.reduction.why_lost
    assert not last.reduction.has_collnet
    assert not last.collectives.obstacle
