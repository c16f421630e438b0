"""Ranks do not always step alike. None may wait long for one that will not come."""

import itertools
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline.wire.channels import CHECKPOINT_FILE
from paceline_torch import _c10d, observe
from paceline_torch._agreement import ballot as _ballot
from paceline_torch._agreement import directives as _agreement
from pipelines import Job, instrument
from ranks import anyone, directive, publish

MOST_STEPS = 3000


@pytest.fixture
def free_running(gang, monkeypatch):
    monkeypatch.setattr(_agreement, "_LEAST_WAIT_S", 0.3)
    monkeypatch.setattr(_ballot, "ANSWER_S", 1.0)
    gang.prompt = False
    return gang


@pytest.mark.parametrize("joined", [0, 1])
def test_once_a_rank_has_joined_a_checkpoint_is_refused_and_nobody_saves(free_running, joined):
    gang = free_running

    def answer():
        heartbeats = gang.heartbeats(1 - joined)
        return heartbeats and heartbeats[-1].checkpoint.error

    def work(rank):
        model, saved = DistributedDataParallel(nn.Linear(2, 2)), []
        optimizer = torch.optim.SGD(model.parameters())
        observe(optimizer, checkpoint=lambda: saved.append(dist.barrier()))
        with model.join():
            for step in range(4 if rank == joined else MOST_STEPS):
                if step == 8:
                    request = directive(1, None, remediation="job-r1")
                    (gang.folder / CHECKPOINT_FILE).write_text(request)
                model(torch.ones(1, 2)).sum().backward()
                optimizer.step()
                if answer():
                    break
        return saved

    assert gang.run(work, ranks=2) == [[], []]
    assert answer().startswith(("absent: 1 of 2 ranks", "uneven"))


def test_a_rank_that_has_skipped_an_update_saves_at_the_same_step_as_the_others(free_running):
    gang = free_running

    def work(rank):
        model, saved_at = DistributedDataParallel(nn.Linear(2, 2)), []
        optimizer = torch.optim.SGD(model.parameters())
        observe(optimizer, checkpoint=lambda: saved_at.append(step))
        requests, request = itertools.count(1), None
        for step in range(MOST_STEPS):
            model(torch.ones(1, 2)).sum().backward()
            if (rank, step) != (1, 3):
                optimizer.step()
            if anyone(saved_at):
                return saved_at
            # A request that comes before the rank has mended its count is refused.
            answer = gang.heartbeats(rank)[-1].checkpoint
            if step == 6 or anyone(answer.error and answer.request == request):
                number = next(requests)
                request = f"job-r{number}"
                publish(directive(number, None, remediation=request), CHECKPOINT_FILE)
            time.sleep(0.01)
        return None

    first, second = gang.run(work, ranks=2)

    assert len(first) == 1
    assert first == second


def test_ranks_that_never_pause_for_a_directive_all_switch_at_one_step(free_running):
    gang, job = free_running, Job("ScheduleInterleaved1F1B", ranks=4, chunks=2)
    orders = job.orders(3)

    def work(rank):
        instrument()
        training = job.build().run(1)
        for generation, order in enumerate(orders, 1):
            publish(directive(generation, order))
            while not anyone(
                rank == 0 and gang.records()[0][-1].directive.generation == generation
            ):
                training.run(1)

    gang.run(work, ranks=4)

    assert {step.directed_order for step in gang.steps()} == {None, *orders}


def test_with_a_rank_that_lacks_paceline_a_plan_is_refused(free_running):
    gang, job = free_running, Job()

    def work(rank):
        if rank == 0:
            instrument()
        training = job.build().run(1)
        publish(directive(1, job.orders(1)[0]))
        while not anyone(rank == 0 and gang.records()[0][-1].directive.refusal):
            training.run(1)

    gang.run(work, ranks=2)

    last = gang.records()[0][-1]
    assert last.directive.refusal.reason == "absent: 1 of 2 ranks did not answer in time"
    assert last.stage.order == last.stage.own_order


def test_its_own_groups_take_the_route_to_the_master_and_not_the_hostnames_address(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setattr(dist.ProcessGroupGloo, "create_device", lambda **how: how)

    assert _c10d._gloo_device() == {"hostname": "127.0.0.1"}
