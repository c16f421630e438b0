"""Which state keeps a pipeline from being re-planned, as observed in one step."""

import random
import sys
from contextvars import ContextVar
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint

from paceline.pipeline import Operation
from paceline_torch._failsafe import is_on
from paceline_torch._plugins.pipeline.sampling import Sample

WIDTH, MICROBATCHES = 4, 6
GLOBAL = torch.Generator()
IN_CONTEXT = ContextVar("generator", default=None)


def verdict(*modules):
    """Runs the modules as the stages of one rank."""
    stages = [SimpleNamespace(submod=module, num_stages=len(modules)) for module in modules]
    sample = Sample(stages, torch.device("cpu"))
    for number, module in enumerate(modules):
        forward = sample.wrap(module, number, Operation.FORWARD)
        backward = sample.wrap(torch.Tensor.backward, number, Operation.BACKWARD)
        for inputs in torch.randn(MICROBATCHES, 3, WIDTH, requires_grad=True):
            backward(forward(inputs).sum())
    assert is_on()
    return sample.order_dependence


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("level", torch.zeros(()))
        self.calls = 0

    def forward(self, values):
        self.function(self)
        return values.sin()


class Recomputed(nn.Sequential):
    def forward(self, values):
        return checkpoint(super().forward, values, use_reentrant=False)


class Tracker:
    """It keeps a generator as Megatron does."""

    def __init__(self):
        self.states = {"model": torch.get_rng_state()}

    def draw(self):
        with torch.random.fork_rng([]):
            torch.set_rng_state(self.states["model"])
            torch.rand(1)
            self.states["model"] = torch.get_rng_state()


def through(generator, draw):
    return lambda _: draw(generator)


def from_context(_):
    torch.rand(1, generator=IN_CONTEXT.get())


def from_unnamed_module(_):
    vars(sys.modules["noise_of_the_job"])["DICE"].random()


DRAWS = {
    "torch's default": lambda _: torch.rand(1),
    "random's default": lambda _: random.random(),
    "numpy's default": lambda _: np.random.rand(),
    "a global": lambda _: torch.rand(1, generator=GLOBAL),
    "a Random": through(random.Random(0), random.Random.random),
    "numpy's Generator": through(np.random.default_rng(0), np.random.Generator.random),
    "a RandomState": through(np.random.RandomState(0), np.random.RandomState.rand),
    "nested": through(
        {"a": [(torch.Generator(),)]}, lambda d: torch.rand(1, generator=d["a"][0][0])
    ),
    "a partial": through(partial(torch.rand, 1, generator=torch.Generator()), lambda f: f()),
    "a tracker": through(Tracker(), Tracker.draw),
    "a context variable": from_context,
    "another module's global": from_unnamed_module,
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_generator_may_move_in_one_place_but_not_in_two(draw, monkeypatch):
    monkeypatch.setitem(sys.modules, "noise_of_the_job", module := ModuleType("noise_of_the_job"))
    module.DICE = random.Random(0)
    IN_CONTEXT.set(torch.Generator())

    assert verdict(Calling(draw), nn.Tanh()) == ""
    assert "random numbers" in verdict(Calling(draw), Calling(draw))


def test_a_generator_that_a_recomputation_does_not_rewind_moves_in_two_places():
    assert verdict(Recomputed(nn.Dropout(), nn.Tanh())) == ""
    assert "random numbers" in verdict(Recomputed(Calling(DRAWS["a global"])))


def test_a_draw_in_a_late_microbatch_is_seen():
    def in_the_last(module):
        module.calls += 1
        if module.calls == MICROBATCHES:
            torch.rand(1)

    assert "random numbers" in verdict(Calling(in_the_last), Calling(in_the_last))


def count(module):
    module.calls += 1


def replace_level(module):
    module.level = module.level + 1


def fill_cache(module):
    if not module.level:
        replace_level(module)


def norm():
    return nn.BatchNorm1d(WIDTH)


@pytest.mark.parametrize(
    ("stages", "reason"),
    [
        (lambda: [norm(), norm()], ""),
        (lambda: [Recomputed(norm().eval(), nn.LayerNorm(WIDTH))], ""),
        (lambda: [Calling(count)], ""),
        (lambda: [Calling(fill_cache)], ""),
        (lambda: [Recomputed(norm())], "a backward pass changes BatchNorm1d."),
        (lambda: [Recomputed(spectral_norm(nn.Linear(WIDTH, WIDTH)))], "a backward pass changes"),
        (lambda: [Recomputed(FakeQuantize(), nn.Tanh())], "changes"),
        (lambda: [Recomputed(Calling(count))], "a backward pass changes Calling.calls"),
        (lambda: [nn.BatchNorm1d(WIDTH, affine=False)] * 2, "two stages on a rank change"),
        (lambda: [Calling(replace_level)], "a forward pass changes Calling.level"),
        (lambda: [Calling(lambda m: m.level.add_(1))], "a forward pass changes Calling.level"),
        (lambda: [Calling(lambda m: m.level.data.add_(1))], "a forward pass changes Calling.level"),
    ],
)
def test_a_buffer_is_judged_by_the_operations_that_move_it(stages, reason):
    found = verdict(*stages())
    assert reason in found
    assert bool(found) == bool(reason)


def test_the_search_wakes_no_lazy_object():
    class Lazy:
        def __getattribute__(self, name):
            raise AssertionError(f"{name} was asked for")

    module = Calling(count)
    vars(module)["helper"] = Lazy()
    assert verdict(module) == ""
