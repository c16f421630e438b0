"""megatron-core names the device "cuda" wherever it makes a buffer."""

import functools

import torch


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, device=None, **kwargs):
        return factory(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return make


torch.empty, torch.tensor, torch.zeros = map(_on_cpu, (torch.empty, torch.tensor, torch.zeros))
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda *_: None
