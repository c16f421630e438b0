import inspect
import itertools
import os
import resource
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import paceline_torch
from paceline.wire import channels
from pipelines import instrument
from ranks import (
    MICROBATCHES,
    STEPS_TO_AGREE,
    WIDTH,
    CheckedTraining,
    all_forwards_first,
    directive,
    one_at_a_time,
    plain_layers,
    publish,
)


def test_the_public_surface_is_small_and_the_schedule_takes_1f1bs_arguments():
    ours, theirs = (
        list(inspect.signature(schedule).parameters)
        for schedule in (paceline_torch.AdaptiveSchedule, Schedule1F1B)
    )

    assert paceline_torch.__all__ == [
        "AdaptiveSchedule",
        "BalancedTrainerMixin",
        "adapt_reduction",
        "balanced",
        "observe",
    ]
    assert ours[:3] == theirs[:3]


def test_outside_a_training_job_it_trains_and_writes_nothing(gang):
    gang.environment.clear()

    gang.run(lambda _: CheckedTraining().run(4))

    assert gang.records() == []


def test_by_default_a_stage_holds_no_more_than_under_1f1b(gang):
    gang.run(lambda _: CheckedTraining().run(2))

    assert [records[-1].stage.peak_activations for records in gang.records()] == [3, 2, 1]


@pytest.mark.parametrize("cap", [1, 3])
def test_the_cap_bounds_the_tensors_that_are_really_alive(gang, cap):
    def work(_):
        training, alive, peak = CheckedTraining(max_activations=cap), [], 0
        training.run(1)

        def note(_module, _inputs, hidden):
            nonlocal peak
            alive.append(weakref.ref(hidden.untyped_storage()))
            peak = max(peak, sum(storage() is not None for storage in alive))

        training.part[1].register_forward_hook(note)
        training.run(2)
        return peak

    assert max(gang.run(work)) == cap


@pytest.mark.parametrize("cap", [0, 2.5, "8"])
def test_a_senseless_cap_is_an_error(gang, cap):
    def work(_):
        with pytest.raises(ValueError, match="max_activations must be a whole number"):
            CheckedTraining(max_activations=cap)

    gang.run(work)


def test_evaluation_may_come_between_steps_and_change_the_batch_size(gang):
    def work(_):
        training = CheckedTraining()
        for rows in 2, 3, 2:
            training.evaluate(rows=rows + 2)
            training.run(2, rows=rows)

    gang.run(work)

    assert [step.number for step in gang.steps()] == list(range(6))


def test_two_schedules_and_the_users_own_transfers_share_a_group(gang):
    def work(rank):
        first, second = CheckedTraining(), CheckedTraining()
        token = torch.tensor([rank])
        for training in first, second, first, second:
            training.run(1)
            if rank < 2:
                (dist.recv if rank else dist.send)(token, 1 - rank)
        return int(token)

    assert gang.run(work) == [0, 0, 2]


@pytest.mark.parametrize("trouble", ["full", "missing"])
def test_a_broken_telemetry_volume_costs_no_step(gang, trouble):
    def work(rank):
        if trouble == "full":
            training = CheckedTraining()
            resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
        else:
            os.environ[channels.TELEMETRY_DIR_ENV] = str(gang.folder / "missing")
            training = CheckedTraining()
        training.run(6)

    gang.run(work)

    # Each of the three ranks has a file of records and one of heartbeats.
    written = sum(file.stat().st_size for file in gang.folder.glob("rank-*"))
    assert written == (3 * 2 * 1500 if trouble == "full" else 0)


def test_a_job_that_is_also_instrumented_has_each_step_reported_once(gang):
    def work(_):
        instrument()
        publish(directive(1, all_forwards_first()))
        CheckedTraining(max_activations=MICROBATCHES).run(STEPS_TO_AGREE + 1)

    gang.run(work)

    assert [step.number for step in gang.steps()] == list(range(STEPS_TO_AGREE + 1))
    assert gang.steps()[-1].directed_order == all_forwards_first()


@pytest.mark.parametrize("delegated", [(), (0, 1)], ids=["direct", "delegated"])
def test_gradients_accumulate_over_steps_between_which_the_plan_changes(gang, delegated):
    orders, batches = [all_forwards_first(), one_at_a_time(), None], STEPS_TO_AGREE + 2

    def work(_):
        training = CheckedTraining(max_activations=MICROBATCHES, scale_grads=False)
        step, count = training.schedule.step, itertools.count()

        def publishing_after_the_first_batch(*args, **kwargs):
            done, batch = divmod(next(count), batches)
            if batch == 1:
                publish(directive(done + 1, orders[done], delegated_links=delegated))
            return step(*args, **kwargs)

        training.schedule.step = publishing_after_the_first_batch
        training.run(len(orders), batches=batches)

    gang.run(work)

    switches = {step.directive.since_step for step in gang.steps() if step.directive.generation}
    assert [step % batches > 0 for step in switches] == [True] * len(orders)
    assert gang.steps()[-1].directive.generation == 3


class Fork(nn.Module):
    """Sends on two tensors that need gradients, a mask, one that goes unused, and a half."""

    def __init__(self, stage):
        super().__init__()
        self.a, self.b, self.stage = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), stage

    def forward(self, x, skip=None, mask=None, ignored=None, scale=None):
        if self.stage:
            x = (self.a(x).tanh() * mask + self.b(skip)) * scale[0]
        else:
            x, skip, mask = self.a(x), self.b(x), x > 0
        scale = torch.full((len(x), 1), 0.5, dtype=torch.float16)
        return x if self.stage == 2 else (x, skip.sin(), mask, x.cos(), scale)


@pytest.mark.parametrize("delegated", [(), (0, 1)], ids=["direct", "delegated"])
def test_stages_may_have_several_inputs_and_outputs(gang, delegated):
    def work(_):
        publish(directive(1, all_forwards_first(), delegated_links=delegated))
        training = CheckedTraining(Fork, max_activations=MICROBATCHES)
        training.run(STEPS_TO_AGREE + 1)
        training.evaluate()
        training.run(1, rows=3)

    gang.run(work)

    assert gang.steps()[-1].follows(all_forwards_first(), delegated)


def test_the_last_stage_may_drop_its_outputs(gang):
    def work(rank):
        stage = PipelineStage(plain_layers(rank), rank, 2, torch.device("cpu"))
        schedule = paceline_torch.AdaptiveSchedule(stage, MICROBATCHES, nn.MSELoss())
        batch = torch.ones(MICROBATCHES, 8)
        return schedule.step(target=batch, return_outputs=False) if rank else schedule.step(batch)

    assert gang.run(work, ranks=2) == [None, None]
