"""A sampled step sees the state that lives on a GPU."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from paceline.pipeline import Operation
from paceline_torch._plugins.pipeline.sampling import Sample

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(100)]

BUSY_CYCLES = 20_000_000_000


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(4, device="cuda"))

    def forward(self, values):
        self.level.data.add_(1)
        return values + self.level


def verdict(modules, may_wait):
    stages = [SimpleNamespace(submod=module, num_stages=len(modules)) for module in modules]
    sample = Sample(stages, torch.device("cuda", 0), may_wait)
    for number, module in enumerate(modules):
        forward = sample.wrap(module, number, Operation.FORWARD)
        for _ in range(3):
            forward(torch.ones(4, device="cuda"))
    return sample.order_dependence


def test_generators_and_writes_through_data_are_seen_and_a_routine_sample_does_not_wait(on_gpu):
    def work(_):
        assert verdict([nn.Dropout(), nn.Tanh()], may_wait=False) == ""
        assert "random numbers" in verdict([nn.Dropout(), nn.Dropout()], may_wait=False)
        drifting = Drifting()
        assert "Drifting.level" in verdict([drifting], may_wait=True)

        torch.cuda._sleep(BUSY_CYCLES)
        verdict([drifting], may_wait=False)
        assert not torch.cuda.current_stream().query()

    on_gpu.meet_at_the_end = False
    on_gpu.run(work, ranks=1)
