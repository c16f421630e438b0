"""A pipeline combined with data parallelism."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage

from paceline_torch import AdaptiveSchedule
from ranks import (
    MICROBATCHES,
    STEPS_TO_AGREE,
    WIDTH,
    CheckedTraining,
    all_forwards_first,
    directive,
    plain_layers,
    publish,
)


class WithASpare(nn.Module):
    def __init__(self, stage):
        super().__init__()
        self.used, self.spare = plain_layers(stage), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.used(x)


@pytest.mark.parametrize(
    ("layers", "ddp"),
    [
        pytest.param(plain_layers, None, id="the user's own all-reduce"),
        pytest.param(plain_layers, {}, id="DDP"),
        pytest.param(plain_layers, {"gradient_as_bucket_view": True}, id="DDP with bucket views"),
        pytest.param(WithASpare, {"find_unused_parameters": True}, id="DDP with unused weights"),
    ],
)
def test_replicas_switch_at_one_step_and_match_one_process_on_all_their_data(gang, layers, ddp):
    def work(_):
        training = CheckedTraining(layers, replicas=2, ddp=ddp, max_activations=MICROBATCHES)
        training.run(2)
        publish(directive(1, all_forwards_first(2), delegated_links=[2]))
        training.run(STEPS_TO_AGREE + 1)
        training.evaluate()
        training.run(2)

    gang.run(work, ranks=4)

    pipeline = gang.steps()[-1].pipeline
    assert [replica.ranks for replica in pipeline.replicas] == [(0, 1), (2, 3)]
    assert (pipeline.order, pipeline.delegation) == (all_forwards_first(2), {0: "Off", 2: "On"})


def test_ddps_hook_runs_once_a_step_and_not_under_no_sync(gang):
    def work(_):
        training, calls = CheckedTraining(replicas=2, ddp={}), []

        def counting(group, bucket):
            calls.append(bucket.index())
            return allreduce_hook(group, bucket)

        training.module.register_comm_hook(training.peers, counting)
        training.run(2)
        calls.clear()
        training.run(3)
        with training.module.no_sync():
            batch = torch.ones(2 * MICROBATCHES, WIDTH, dtype=torch.float64)
            training.schedule.step(*[batch] * training.stage.is_first, target=batch)
        return calls

    assert gang.run(work, ranks=4) == [[0, 0, 0]] * 4


def test_the_replica_with_the_least_room_sets_each_stages_cap(gang):
    gang.run(lambda rank: CheckedTraining(replicas=2, max_activations=[5, 1, 2, 4][rank]).run(2), 4)

    assert gang.steps()[-1].pipeline.measured.max_activations == (2, 1)


def test_a_stage_sharded_by_fsdp_is_re_planned(gang):
    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
        layers = fully_shard(plain_layers(rank), mesh=mesh["dp"])
        stage = PipelineStage(layers, rank % 2, 2, torch.device("cpu"), group=mesh.get_group("pp"))
        batch = torch.ones(MICROBATCHES, WIDTH)
        schedule = AdaptiveSchedule(stage, MICROBATCHES, nn.MSELoss(), max_activations=MICROBATCHES)
        publish(directive(1, all_forwards_first(2)))
        for _ in range(STEPS_TO_AGREE + 1):
            schedule.step(*[batch] * stage.is_first, target=batch)
        return all(weight.grad is not None for weight in layers.parameters())

    assert all(gang.run(work, ranks=4))
    assert gang.steps()[-1].directed_order == all_forwards_first(2)
