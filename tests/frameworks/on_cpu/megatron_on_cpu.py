"""megatron-core names the device "cuda" wherever it makes a buffer or checks a type."""

import functools

import torch


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, device=None, **kwargs):
        return factory(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return make


def _type_as_on_cuda(tensor, dtype=None, original=torch.Tensor.type):
    return original(tensor, dtype) if dtype else original(tensor).replace("torch.", "torch.cuda.")


torch.empty, torch.tensor, torch.zeros = map(_on_cpu, (torch.empty, torch.tensor, torch.zeros))
torch.Tensor.type = _type_as_on_cuda
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda *_: None
