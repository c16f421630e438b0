"""The layers and optimizers of the programs."""

import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint


class BadBatch(Exception):
    """The job catches it, and runs the step again."""


class Noise(nn.Module):
    """All such layers of a rank draw from one generator, which is not torch's default."""

    generator = torch.Generator()

    def forward(self, values):
        noise = torch.randn(values.shape, generator=self.generator)
        return values + 0.1 * noise.to(values)


class LayerScale(nn.Module):
    """It makes the gradients before it far smaller than their neighbours in a bucket."""

    def forward(self, values):
        return values * 1e-6


_MIDDLES = {
    "batch norm": nn.BatchNorm1d,
    "dropout": lambda _: nn.Dropout(0.2),
    "own generator": lambda _: Noise(),
    "layer scale": lambda _: LayerScale(),
}


class Block(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.up = nn.Linear(program.width, program.width, bias=False)
        self.middle = _MIDDLES.get(program.layers, nn.Identity)(program.width)
        self.down = nn.Linear(program.width, program.width, bias=False)
        if program.layers == "spectral norm":
            spectral_norm(self.up)
        self._is_recomputed = program.activation_checkpointing

    def forward(self, values):
        if self._is_recomputed:
            return values + checkpoint(self._branch, values, use_reentrant=False)
        return values + self._branch(values)

    def _branch(self, values):
        return self.down(self.middle(self.up(values)).tanh())


class Stage(nn.Module):
    """The whole model, or a pipeline's part of it."""

    def __init__(self, program):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(program) for _ in range(1 if program.schedule else 2)))
        heads = 2 if program.unused_parameters else 1
        self.heads = nn.ModuleList(nn.Linear(program.width, program.width) for _ in range(heads))
        self.refuses_next_batch = False

    def forward(self, values, head=0):
        if self.refuses_next_batch:
            self._refuse()
        return self.heads[head](self.blocks(values))

    @torch.compiler.disable
    def _refuse(self):
        self.refuses_next_batch = False
        raise BadBatch


class Descent(torch.optim.Optimizer):
    """A job's own optimizer. Unlike torch's, it can be compiled as one graph."""

    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.sub_(0.02 * weight.grad)


def make_optimizer(name, weights):
    if name == "SGD":
        return torch.optim.SGD(weights, lr=0.02, momentum=0.5, foreach=False)
    if name == "AdamW":
        # With the usual epsilon, a gradient near zero would magnify its own rounding.
        groups = [{"params": weights[:1]}, {"params": weights[1:], "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, lr=1e-3, eps=1e-2, foreach=False)
    return Descent(weights)
