"""The contract with torch's private API. A new torch is supported when this file passes on it."""

import inspect

import pytest
import torch
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.checkpoint import checkpoint

from paceline_torch._adapter import SUPPORTED_TORCH, HookedSchedule
from ranks import MICROBATCHES, WIDTH, CheckedTraining, plain_layers


class Block(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self._compute = compute

    def forward(self, x):
        return self._compute(self, x)


def after_the_first(compute):
    return lambda stage: Block(compute) if stage else plain_layers(stage)


def frozen(*stages):
    return lambda stage: plain_layers(stage).requires_grad_(stage not in stages)


MODELS = {
    "a view as output": after_the_first(lambda m, x: m.a(x).view(-1, 2, 4).view(-1, WIDTH)),
    "a weight used twice": after_the_first(lambda m, x: m.a(m.b(m.a(x).tanh()))),
    "a weight never used": after_the_first(lambda m, x: m.a(x)),
    "a weight off the input's path": after_the_first(lambda m, x: m.a(x) + m.b.weight.sum(0).sin()),
    "a residual": after_the_first(lambda m, x: x + m.b(m.a(x).relu())),
    "checkpointing": after_the_first(lambda m, x: checkpoint(m.a, m.b(x), use_reentrant=False)),
    "a weight added whole": after_the_first(
        lambda m, x: (x.view(-1, 2, WIDTH) + m.a.weight[:2] + m.b.weight[:2]).view(-1, WIDTH)
    ),
    "a transformer layer": lambda _: nn.Sequential(
        nn.Unflatten(1, (2, WIDTH // 2)),
        nn.TransformerEncoderLayer(WIDTH // 2, 2, WIDTH, dropout=0.0, batch_first=True),
        nn.Flatten(),
    ),
    "a frozen first stage": frozen(0),
    "a frozen middle stage": frozen(1),
    "a stage without weights": lambda stage: nn.Tanh() if stage == 1 else plain_layers(stage),
}


def test_the_installed_torch_is_the_supported_one():
    assert torch.__version__.startswith(f"{SUPPORTED_TORCH}.")


def test_our_loop_takes_what_torchs_loop_takes():
    def parameters(method):
        return [(p.name, p.default) for p in inspect.signature(method).parameters.values()]

    assert parameters(HookedSchedule._own_loop) == parameters(Schedule1F1B._step_microbatches)


@pytest.mark.parametrize("layers", MODELS.values(), ids=MODELS)
def test_gradients_match_one_process_for(gang, layers):
    gang.run(lambda _: CheckedTraining(layers, max_activations=MICROBATCHES).run(3))

    assert all(step.pipeline for step in gang.steps())


def test_gradients_match_one_process_with_reentrant_checkpointing(gang):
    layers = after_the_first(lambda m, x: checkpoint(m.a, m.b(x), use_reentrant=True))

    def with_stated_shapes(module, index, *args, **kwargs):
        """torch cannot infer them for such a model."""
        like = torch.empty(2, WIDTH, dtype=torch.float64, requires_grad=True)
        inputs = like if index else like.detach()
        return PipelineStage(module, index, *args, input_args=inputs, output_args=like, **kwargs)

    gang.run(lambda _: CheckedTraining(layers, stage_class=with_stated_shapes).run(3))

    assert all(step.pipeline for step in gang.steps())


def test_weight_gradients_are_really_put_off_to_their_own_operation(gang):
    class Watched(PipelineStage):
        def backward_one_chunk(self, *args, **kwargs):
            super().backward_one_chunk(*args, **kwargs)
            self.had_gradient.append(self.submod[0].weight.grad is not None)

    def work(_):
        training = CheckedTraining(stage_class=Watched)
        training.stage.had_gradient = []
        training.run(1)
        return training.stage.had_gradient[0]

    assert gang.run(work) == [False] * 3


def test_hooks_on_accumulated_gradients_still_run(gang):
    def work(_):
        training, calls = CheckedTraining(), []
        training.run(1)
        training.part[0].weight.register_post_accumulate_grad_hook(calls.append)
        training.run(1)
        return len(calls)

    assert gang.run(work) == [MICROBATCHES] * 3
