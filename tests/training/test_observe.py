import time
from statistics import median
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from paceline.wire.channels import CHECKPOINT_FILE
from paceline_lab.host import wait_until
from paceline_torch import _heartbeat, observe
from paceline_torch._measure import steps as _steps
from paceline_torch._measure import waits as _waits
from ranks import WIDTH, CheckedTraining, directive, plain_layers, publish

PAUSE_MS = 100


def train(wrap, steps, before_step=lambda step: None):
    model = wrap(plain_layers(0))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    observe(optimizer)
    for step in range(steps):
        before_step(step)
        model(torch.ones(2, WIDTH)).sum().backward()
        optimizer.step()


def waiting_ms(heartbeats):
    return median(sum(w.total_ms for w in each.waits) for each in heartbeats if each.step_ms)


def test_under_ddp_every_rank_has_the_step_time_and_only_the_late_one_does_not_wait(gang):
    def work(rank):
        train(DistributedDataParallel, 6, lambda _: time.sleep(PAUSE_MS / 1000 * (rank == 1)))

    gang.run(work)

    timed = [
        [heartbeat for heartbeat in gang.heartbeats(rank) if heartbeat.step_ms] for rank in range(3)
    ]
    assert [[heartbeat.steps_done for heartbeat in own] for own in timed] == [[2, 3, 4, 5, 6]] * 3
    assert all(median(heartbeat.step_ms for heartbeat in own) > 0.9 * PAUSE_MS for own in timed)
    assert [waiting_ms(own) > PAUSE_MS / 2 for own in timed] == [True, False, True]


def test_beside_a_pipeline_it_changes_no_gradient(gang):
    def work(_):
        training = CheckedTraining()
        observe(SimpleNamespace(optimizer=torch.optim.SGD(training.part.parameters(), lr=0)))
        training.run(3)

    gang.run(work)

    assert all(step.pipeline for step in gang.steps())


def test_a_stuck_rank_keeps_its_heartbeat_and_is_behind_in_collectives(gang, monkeypatch):
    monkeypatch.setattr(_heartbeat, "BEAT_S", 0.05)

    def stalled():
        latest = [own[-1] for rank in range(3) if (own := gang.heartbeats(rank))]
        return (
            len(latest) == 3 and all(heartbeat.stalled_s > 0.2 for heartbeat in latest) and latest
        )

    def work(rank):
        seen = []

        def get_stuck(step):
            if (rank, step) == (2, 3):
                seen.extend(wait_until("all stall", stalled, 30))

        train(DistributedDataParallel, 4, get_stuck)
        return seen

    heartbeats = gang.run(work)[2]

    first, second, stuck = (heartbeat.progress[0].begun for heartbeat in heartbeats)
    assert first == second > stuck
    assert [heartbeat.blocked for heartbeat in heartbeats] == [True, True, False]
    assert heartbeats[0].progress[0].timeout_s > 0


def test_a_step_is_reported_only_when_the_device_has_reached_it_and_nothing_waits(
    gang, monkeypatch
):
    """With a stand-in for CUDA's events, which have no way to wait."""
    device = SimpleNamespace(caught_up=False)

    class LaggingMark:
        reached = property(lambda _: device.caught_up)

        def __init__(self, _):
            pass

        def ms_since(self, _):
            return 7.0

    for module in _steps, _waits:
        monkeypatch.setattr(module, "TimingEvent", LaggingMark)

    def work(_):
        def catch_up(step):
            assert gang.heartbeats(0) == []
            device.caught_up = step == 3

        train(lambda model: model, 4, catch_up)

    gang.run(work, ranks=1)

    assert [heartbeat.step_ms for heartbeat in gang.heartbeats(0)] == [None, 7, 7, 7]


def test_outside_a_training_job_it_does_nothing(gang):
    gang.environment.clear()

    def work(_):
        optimizer = torch.optim.SGD(plain_layers(0).parameters())
        observe(optimizer)
        return len(optimizer._optimizer_step_pre_hooks), dist.get_rank()

    assert gang.run(work, ranks=1) == [(0, 0)]


def test_anything_but_an_optimizer_is_an_error():
    with pytest.raises(TypeError, match="takes a torch optimizer, not Linear"):
        observe(torch.nn.Linear(1, 1))


def test_all_ranks_save_once_at_one_step_and_a_failed_save_costs_no_step(gang):
    def work(rank):
        model, saved_at = DistributedDataParallel(plain_layers(0)), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def save():
            saved_at.append(step)
            dist.barrier()
            if rank == 1:
                raise OSError("disk full")

        observe(optimizer, checkpoint=save)
        for step in range(12):
            if step == 3:
                publish(directive(1, None, remediation="job-r1"), CHECKPOINT_FILE)
            model(torch.ones(2, WIDTH)).sum().backward()
            optimizer.step()
        wait_until("it is reported", lambda: gang.heartbeats(rank)[-1].checkpoint.request)
        return saved_at

    (step,), *others = gang.run(work)

    assert others == [[step]] * 2
    answers = [gang.heartbeats(rank)[-1].checkpoint for rank in range(3)]
    assert {(answer.request, answer.after_step) for answer in answers} == {("job-r1", step)}
    assert [answer.error for answer in answers] == ["", "OSError: disk full", ""]
