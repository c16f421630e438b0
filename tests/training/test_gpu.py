"""The training library on CUDA and NCCL. One GPU will do, as each rank poses as a host of its own.

`tests/cuda` has the tests that ask the engine for findings, and those of the emulator's rules.
"""

import json
import os

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel

import rerouting
from paceline.wire.channels import CHECKPOINT_FILE
from paceline.wire.directive import ProbeRequest
from paceline.wire.records import Wait
from paceline_torch import adapt_reduction, observe
from pipelines import MICROBATCHES, Job, instrument, with_and_without, with_ddp, with_fsdp
from ranks import STEPS_TO_AGREE, WIDTH, CheckedTraining, all_forwards_first, directive, publish
from rebalancing import PARALLEL, Training, slow_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(100)]

DEVICE = "cuda"
BUSY_CYCLES = 200_000_000


def written(gang, rank, kind="steps"):
    lines = (gang.folder / f"rank-{rank}.{kind}.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


def interleaved(**how):
    return Job("ScheduleInterleaved1F1B", chunks=2, device=DEVICE, **how)


@pytest.mark.parametrize(
    ("job", "with_device_id"),
    [
        pytest.param(Job(ranks=4, device=DEVICE), False, id="1F1B, connecting lazily"),
        pytest.param(Job(parallel=with_ddp, device=DEVICE), True, id="1F1B with DDP"),
        pytest.param(interleaved(ranks=4), True, id="interleaved"),
        pytest.param(interleaved(parallel=with_fsdp), True, id="interleaved with FSDP"),
    ],
)
def test_every_number_is_the_stock_schedules_under_any_order(on_gpu, job, with_device_id):
    on_gpu.device_id = on_gpu.device_id if with_device_id else None
    first, second = job.orders(2)
    courses = [(first, ()), (second, (0,)), (None, ())]

    for stock, ours in on_gpu.run(lambda _: with_and_without(job, courses), ranks=4):
        assert ours == stock

    ran = {(r["stage"]["order"], r["stage"]["delegation"]) for r in written(on_gpu, 0)}
    assert ran >= {(first[0], "Off"), (second[0], "On")}


def test_adaptive_schedule_matches_one_process(on_gpu):
    def work(_):
        publish(directive(1, all_forwards_first(2), delegated_links=[2]))
        training = CheckedTraining(replicas=2, ddp={}, max_activations=6, device=DEVICE)
        training.run(STEPS_TO_AGREE + 2)
        training.evaluate()
        training.run(2)

    on_gpu.run(work, ranks=4)

    assert written(on_gpu, 0)[-1]["stage"]["order"] == all_forwards_first(2)[0]


def test_operations_are_timed_on_the_device_and_activations_are_measured_there(on_gpu):
    def work(rank):
        instrument()
        training = Job(device=DEVICE).build()
        if rank == 1:
            training.stages[0].submod.register_forward_hook(lambda *_: keep_busy())
        training.run(4)

    on_gpu.run(work, ranks=2)

    first, second = (written(on_gpu, rank)[-1]["stage"] for rank in range(2))
    assert second["forward_ms"] > max(50, 2 * first["forward_ms"])
    assert first["max_activations"] == MICROBATCHES
    assert first["downstream"]["posted_ms"]


def keep_busy():
    torch.cuda._sleep(BUSY_CYCLES)


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2, WIDTH, device=DEVICE)).square().sum().backward()
        optimizer.step()


def test_watching_never_makes_the_host_wait_for_the_device(on_gpu):
    def work(_):
        instrument()
        model = nn.Linear(WIDTH, WIDTH, device=DEVICE)
        train(model, optimizer := torch.optim.SGD(model.parameters()), 2)
        torch.cuda._sleep(20 * BUSY_CYCLES)
        (behind := torch.cuda.Event()).record()
        train(model, optimizer, 3)
        ahead = not behind.query()
        torch.cuda.synchronize()
        train(model, optimizer, 1)
        return ahead

    assert on_gpu.run(work, ranks=1) == [True]
    assert written(on_gpu, 0, "pulses")[-1]["steps_done"] >= 5


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard], ids=["DDP", "FSDP"])
def test_waits_are_timed_on_the_device_and_only_the_slow_rank_has_none(on_gpu, wrap):
    def work(rank):
        instrument()
        model = wrap(nn.Linear(WIDTH, WIDTH, device=DEVICE))
        if rank == 1:
            model.register_forward_hook(lambda *_: keep_busy())
        train(model, optimizer := torch.optim.SGD(model.parameters()), 6)
        torch.cuda.synchronize()
        train(model, optimizer, 1)

    on_gpu.run(work, ranks=2)

    beats = ([b for b in written(on_gpu, rank, "pulses") if b["waits"]][-1] for rank in range(2))
    waiter_ms, slow_ms = (sum(Wait(*wait).total_ms for wait in beat["waits"]) for beat in beats)
    assert waiter_ms > 50 + slow_ms


def test_a_training_step_can_still_be_captured_in_a_cuda_graph(on_gpu):
    def work(_):
        instrument()
        model, graph = nn.Linear(WIDTH, WIDTH, device=DEVICE), torch.cuda.CUDAGraph()
        optimizer = torch.optim.SGD(model.parameters())
        with torch.cuda.stream(torch.cuda.Stream()):
            train(model, optimizer, 3)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            train(model, optimizer, 1)
        before = model.bias.tolist()
        graph.replay()
        return model.bias.tolist() != before

    assert on_gpu.run(work, ranks=1) == [True]
    assert on_gpu.log(0) == ""


def test_an_optimizer_that_ddp_runs_inside_the_backward_pass_blocks_nothing(on_gpu):
    def work(_):
        instrument()
        for _ in range(2):
            layer = nn.Linear(WIDTH, WIDTH, device=DEVICE)
            _apply_optimizer_in_backward(torch.optim.SGD, layer.parameters(), {"lr": 0.1})
            model = DistributedDataParallel(layer)
            for _ in range(3):
                model(torch.ones(2, WIDTH, device=DEVICE)).sum().backward()

    on_gpu.run(work, ranks=2)

    assert written(on_gpu, 0)[-1]["collectives"]["obstacle"]
    assert on_gpu.log(0) == ""


def test_adapt_reduction_and_checkpoints_work_with_several_ranks_a_node(on_gpu):
    def work(rank):
        os.environ["GROUP_RANK"] = str(rank // 2)
        weights, saved = [], []
        for adapt in id, adapt_reduction:
            torch.manual_seed(rank)
            adapt(model := DistributedDataParallel(nn.Linear(WIDTH, WIDTH, device=DEVICE)))
            train(model, optimizer := torch.optim.SGD(model.parameters()), 3)
            weights.append(model.module.weight.tolist())
        observe(optimizer, checkpoint=lambda: saved.append(torch.distributed.barrier()))
        publish(directive(1, None, remediation="job-r1"), CHECKPOINT_FILE)
        train(model, optimizer, STEPS_TO_AGREE + 3)
        return weights[0] == weights[1], len(saved)

    assert on_gpu.run(work, ranks=4) == [(True, 1)] * 4


@pytest.mark.parametrize("parallel", PARALLEL)
def test_rebalanced_steps_give_the_same_gradients(on_gpu, parallel):
    def work(_):
        training = Training(parallel, DEVICE)
        publish(slow_ranks(1, {1: 3.0}))
        training.run(STEPS_TO_AGREE + 3)
        return training.samples_run[-1], training.worst_error

    ran, errors = zip(*on_gpu.run(work, 4), strict=True)
    assert ran[1] < min(ran[0], *ran[2:])
    assert max(errors) < 1e-10


@pytest.mark.parametrize("parallel", rerouting.PARALLEL)
def test_a_probe_another_ring_and_many_paths_give_the_same_gradients(on_gpu, parallel):
    def work(rank):
        rerouting.as_nodes(rank)
        training = rerouting.Training(parallel, DEVICE)
        training.follow(directive(1, None, probe=ProbeRequest(time=1, links=True)))
        for generation, route in enumerate(rerouting.ROUTES, 2):
            training.follow(directive(generation, None, **route))
        return training.worst_error

    assert max(on_gpu.run(work, 4)) < 1e-10
    assert on_gpu.log(0).count("Paceline is moving the collectives") == len(rerouting.ROUTES)
    assert "Refused" not in on_gpu.log(0)
