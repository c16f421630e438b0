"""Real ranks that know nothing of Paceline but `observe()`, judged by the engine."""

import copy
import gc
import hashlib
import os
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from judging import findings_of, judged
from paceline.wire.sampling import STEPS_AFTER_A_MOVE, STRIDE
from paceline_torch import observe
from paceline_torch._measure import waits as _waits
from paceline_torch._measure.cpu_wait import CpuWait

RANKS, WIDTH, PAUSE_S = 4, 8, 0.015
HEALTHY_STEPS, SLOW_STEPS = 12, 7


class Block(nn.Module):
    slowdown = 1

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("table", torch.ones(WIDTH))

    def forward(self, batch):
        time.sleep(PAUSE_S * Block.slowdown)
        return self.down(self.up(batch * self.table).tanh())


def ddp(model):
    dist.new_group([0, 1])
    dist.new_group()
    return DistributedDataParallel(model)


def ddp_with_a_hook(model):
    model = DistributedDataParallel(model)
    model.register_comm_hook(None, fp16_compress_hook)
    return model


def sharded(model, mesh):
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp(model):
    return sharded(model, init_device_mesh("cpu", (RANKS,)))


def hsdp(model):
    return sharded(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))


def tensor_by_fsdp(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for block in model:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return sharded(model, mesh["dp"])


def experts(model):
    def route(_module, _inputs, output):
        return functional.all_to_all_single_autograd(output, None, None, dist.group.WORLD)

    for block in model:
        block.register_forward_hook(route)
    return DistributedDataParallel(model)


def train(wrap, steps, before_step=lambda step: None):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(Block(), Block()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    observe(optimizer)
    for step in range(steps):
        before_step(step)
        model(torch.ones(RANKS, WIDTH)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("wrap", "loader"),
    [(wrap, False) for wrap in (ddp, ddp_with_a_hook, fsdp, hsdp, tensor_by_fsdp, experts)]
    + [(ddp, True), (hsdp, True)],
)
def test_each_rank_in_turn_is_named_when_it_is_slow_and_no_other_is(gang, wrap, loader):
    turn = HEALTHY_STEPS + SLOW_STEPS

    def work(rank):
        cpu_wait = CpuWait()

        def disturb(step):
            slow = step // turn == rank and step % turn >= HEALTHY_STEPS
            # A delay of up to twice the wait for a CPU is put down to that, and names nobody.
            delay_s = slow * (14 * PAUSE_S + 2 * cpu_wait.end_step() / 1000)
            if loader:
                time.sleep(delay_s)
            else:
                Block.slowdown = 1 + delay_s / (2 * PAUSE_S)

        train(wrap, RANKS * turn, disturb)

    gang.run(work, ranks=RANKS)

    assert findings_of(judged(gang, RANKS)) == [("Compute", rank) for rank in range(RANKS)]


def test_a_rank_short_of_cpu_counts_what_its_other_threads_wait(gang):
    def compute():
        hashlib.pbkdf2_hmac("sha256", b"", b"", 200_000)  # without the GIL, as a transport runs

    def work(_):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        cpu_wait = CpuWait()
        with ThreadPoolExecutor(3) as others:

            def step(own_work):
                began, jobs = time.process_time(), [others.submit(compute) for _ in range(3)]
                own_work()
                for job in jobs:
                    job.result()
                return cpu_wait.end_step(), 1000 * (time.process_time() - began)

            step(compute)
            return step(lambda: None)

    ((waited_ms, ran_ms),) = gang.run(work, ranks=1)

    assert waited_ms > ran_ms / 2


def test_ranks_report_their_groups_and_their_places_in_them(gang):
    gang.run(lambda _: train(hsdp, 3), ranks=RANKS)

    members = {}
    for rank in range(RANKS):
        for wait in [each for each in gang.heartbeats(rank) if each.step_ms][-1].waits:
            members.setdefault(wait.group, [None] * wait.ranks)[wait.position] = rank
    assert sorted(members.values()) == [[0, 1], [0, 2], [1, 3], [2, 3]]


def test_a_rank_that_waits_where_it_cannot_be_timed_claims_nothing(gang):
    def work(_):
        # As an extension would call it, from C++.
        backend = dist.new_group()._get_backend(torch.device("cpu"))
        train(DistributedDataParallel, 4, lambda _: backend.allreduce([torch.ones(1)]).wait())

    gang.run(work, ranks=2)

    assert {heartbeat.waits for heartbeat in gang.heartbeats(0)} == {None}


def test_another_threads_collectives_are_no_wait(gang):
    def work(rank):
        group = dist.new_group()

        def save():
            time.sleep(0.2 * rank)
            dist.barrier(group)

        saver = threading.Thread(target=save)
        train(DistributedDataParallel, 16, lambda step: step == 2 and saver.start())
        saver.join()

    gang.run(work, ranks=2)

    operations = {w.operation for beat in gang.heartbeats(0) for w in beat.waits or ()}
    assert operations == {"broadcast", "gradient all_reduce"}


def test_a_step_of_many_operations_is_timed_now_and_then_until_the_pace_moves(gang, monkeypatch):
    monkeypatch.setattr(_waits, "ALWAYS_TIMED_CALLS", 1)
    monkeypatch.setattr("paceline.wire.sampling._MOVE", 3)
    steady = STEPS_AFTER_A_MOVE + 2 * STRIDE

    def slow_down(step):
        Block.slowdown = 10 if step >= steady else 1

    gang.run(lambda _: train(DistributedDataParallel, steady + 5, slow_down), ranks=2)

    timed = [beat.steps_done - 1 for beat in gang.heartbeats(0) if beat.waits]
    strided = range(STRIDE * (STEPS_AFTER_A_MOVE // STRIDE + 1), steady, STRIDE)
    expected = [*strided, steady + 3, steady + 4]
    assert [step for step in timed if step > STEPS_AFTER_A_MOVE + 1] == expected


def test_no_group_is_kept_alive_and_a_subclass_may_call_its_base(gang):
    class Counting(dist.ProcessGroup):
        def barrier(self, *arguments):
            return super().barrier(*arguments)

    def work(rank):
        group = dist.new_group()
        train(lambda model: model, 2, lambda _: dist.barrier(group))
        dist.destroy_process_group(group)
        alive, group = weakref.ref(group), None
        gc.collect()
        with pytest.raises(RuntimeError, match=r"[Bb]ackend"):
            Counting(rank, 2).barrier(dist.BarrierOptions())
        return alive()

    assert gang.run(work, ranks=2) == [None, None]


def test_a_compiled_model_still_makes_one_graph_and_its_waits_are_timed(gang):
    def work(rank):
        @torch.compile(fullgraph=True, backend="aot_eager")
        def reduced(batch):
            dist.all_reduce(doubled := 2 * batch)
            return functional.all_reduce(doubled, "sum", dist.group.WORLD) + 1

        def late(step):
            time.sleep(0.3 * rank * (step == 3))
            results.append(reduced(torch.ones(1)).item())

        results = []
        train(lambda model: model, 4, late)
        return results

    assert gang.run(work, ranks=2) == [[9] * 4] * 2
    (wait,) = [beat for beat in gang.heartbeats(0) if beat.step_ms][-1].waits
    assert (wait.operation, wait.most_ms > 150) == ("functional collective", True)


def test_a_collective_whose_result_one_rank_ignores_stays_in_its_compiled_graph(gang):
    def work(rank):
        @torch.compile(backend="aot_eager")
        def logged(value):
            total = functional.all_reduce(value, "sum", dist.group.WORLD)
            return value + 0 if rank else total + 0

        train(lambda model: model, 2)
        return logged(torch.ones(1)).item()

    gang.timeout_s = 30
    assert gang.run(work, ranks=2) == [2, 1]


def test_pickling_a_process_group_raises_as_it_does_in_stock_torch(gang):
    def work(_):
        train(DistributedDataParallel, 2)
        for attempt in pickle.dumps, copy.deepcopy:
            with pytest.raises(TypeError, match="cannot pickle"):
                attempt({"group": dist.group.WORLD})

    gang.run(work, ranks=2)
