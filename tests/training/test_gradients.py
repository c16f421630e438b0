"""Models of every sort get the stock schedule's gradients, under forced switches of plan."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from pipelines import Job, with_and_without
from ranks import WIDTH


def with_tensor_hook(block, x):
    hidden = block.a(x)
    if hidden.requires_grad:
        hidden.register_hook(lambda gradient: gradient / 2)
    return block.b(hidden.tanh())


def with_node_hook(block, x):
    hidden = block.a(x)
    if hidden.grad_fn:
        hidden.grad_fn.register_prehook(lambda gradients: (gradients[0] * 3,))
    return hidden.sin()


def two_layers(block, x):
    return block.b(block.a(x).tanh())


def selectively_checkpointed(block, x):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return checkpoint(two_layers, block, x, use_reentrant=False, context_fn=contexts)


def offloaded(block, x):
    with torch.autograd.graph.save_on_cpu():
        return two_layers(block, x)


COMPUTATIONS = [
    two_layers,
    with_tensor_hook,
    with_node_hook,
    selectively_checkpointed,
    offloaded,
    torch.compile(two_layers, backend="aot_eager"),
    lambda m, x: checkpoint(two_layers, m, x, use_reentrant=False),
    lambda m, x: checkpoint(m.a, m.b(x) + m.always, use_reentrant=True),
    lambda m, x: m.a(m.b(m.a(x).tanh())),
    lambda m, x: m.a(x).view(-1, 2, 4).view(-1, WIDTH),
    lambda m, x: m.a(x) + m.b.weight.sum(0).sin(),
    lambda m, x: x + m.b(m.a(x).relu()),
]
ALTERATIONS = [
    lambda m: None,
    lambda m: m.a.requires_grad_(False),
    lambda m: setattr(m.b, "weight", m.a.weight),
    lambda m: m.b.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)),
    lambda m: m.a.weight.register_post_accumulate_grad_hook(lambda w: (w.grad.mul_(0.9), None)[1]),
    lambda m: m.register_full_backward_pre_hook(lambda _, outputs: (outputs[0] * 0.7,)),
]


class Block(nn.Module):
    def __init__(self, compute, alter):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.always, self._compute = nn.Parameter(torch.zeros(WIDTH)), compute
        alter(self)

    def forward(self, x):
        return self._compute(self, x) + self.always


@pytest.mark.parametrize("seed", range(8))
def test_a_random_mix_of_hooks_checkpointing_and_shared_or_frozen_weights(gang, seed):
    def layers(stage):
        dice = random.Random(f"{seed}/{stage}")
        kinds = zip(dice.sample(COMPUTATIONS, 3), dice.choices(ALTERATIONS, k=3), strict=True)
        return nn.Sequential(*(Block(*kind) for kind in kinds))

    schedule, chunks = [("Schedule1F1B", 1), ("ScheduleInterleaved1F1B", 2)][seed % 2]
    # torch cannot infer the shapes of a model with reentrant checkpointing.
    job = Job(schedule, 2 + seed % 4 // 2 * 2, chunks, layers, stated_shapes=True)
    courses = [*zip(job.orders(2, seed), [(), (0,)], strict=True), (None, ())]

    for stock, ours in gang.run(lambda _: with_and_without(job, courses), job.ranks):
        assert ours == stock

    assert all(any(step.follows(*course) for step in gang.steps()[1:]) for course in courses)


@pytest.mark.parametrize("frozen", range(3))
def test_a_stage_that_is_wholly_frozen(gang, frozen):
    if frozen == 0 and torch.__version__ < "2.13":
        pytest.skip("this torch's own schedule fails on a frozen first stage")
    job = Job(ranks=3, layers=lambda s: nn.Linear(WIDTH, WIDTH).requires_grad_(s != frozen))
    courses = [(job.orders(1)[0], (0, 1))]

    for stock, ours in gang.run(lambda _: with_and_without(job, courses)):
        assert ours == stock

    assert gang.steps()[-1].follows(*courses[0])
