"""The state that a pipeline's operations may move: generators, buffers, weights and counters."""

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.nn.modules.batchnorm import _NormBase

from paceline_torch._plugins.pipeline.reach import globals_of_job, is_a, is_library, reachable

_COMPARED_VALUES = 4096


class Kind(Enum):
    GENERATOR = auto()
    NUMBER = auto()
    """A module's attribute, such as a count of its calls."""
    STATISTIC = auto()
    """A running statistic of torch's norm layers. While it moves, no result depends on it."""
    TENSOR = auto()
    """Any other buffer, or a weight. Nothing shows whether a backward pass reads it."""


@dataclass(frozen=True, eq=False)
class State:
    kind: Kind
    name: str
    read: Callable[[], object]
    """Gives another result once the state has moved. It never waits for a device."""
    values: Callable[[], torch.Tensor | None] = lambda: None
    """A copy of some of its bytes, since a write through `.data` shows in nothing else."""


def find_state(roots: Iterable[object], device: torch.device) -> list[State]:
    """All the state that code could move which starts from these objects."""
    readers = _generator_readers()
    hooks = (value for name, value in vars(modules).items() if name.startswith("_global_"))
    everything = reachable(
        [*roots, *_default_generators(device), *globals_of_job(tuple(readers)), *hooks]
    )
    states: list[State] = []
    for found in everything:
        if is_a(found, random.SystemRandom):  # it has no state, and no order repeats its numbers
            continue
        if is_a(found, nn.Module):
            states += _state_of_module(found)
        elif type(found) is dict:
            states += _saved_generators(found)
        elif kind := next((kind for kind in readers if is_a(found, kind)), None):
            states.append(State(Kind.GENERATOR, kind.__name__, partial(readers[kind], found)))
    return states


def _default_generators(device: torch.device) -> Iterator[object]:
    yield torch.default_generator
    yield vars(random)["_inst"]
    if device.type == "cuda":
        yield from torch.cuda.default_generators[device.index : device.index + 1]
    if legacy := sys.modules.get("numpy.random.mtrand"):
        yield legacy._rand


def _generator_readers() -> dict[type, Callable[[Any], object]]:
    """By the generator's type. A job that has not imported numpy has none of numpy's."""
    readers: dict[type, Callable[[Any], object]] = {
        torch.Generator: lambda generator: generator.get_state().tolist(),
        random.Random: random.Random.getstate,
    }
    if numpy := sys.modules.get("numpy.random"):
        readers[numpy.RandomState] = lambda legacy: pickle.dumps(legacy.get_state(legacy=False))
        readers[numpy.Generator] = lambda generator: pickle.dumps(generator.bit_generator.state)
    return readers


def _saved_generators(holder: dict[Any, Any]) -> Iterator[State]:
    """A tracker, such as Megatron's, keeps generators as bytes, and swaps them in to draw."""
    for key, value in holder.copy().items():
        if type(value) is torch.Tensor and value.dtype is torch.uint8 and value.is_cpu:
            yield State(Kind.GENERATOR, "saved state", partial(_identity, holder, key))


def _state_of_module(module: Any) -> Iterator[State]:
    attributes, owner = vars(module), type(module).__name__
    is_torchs = is_library(type(module).__module__)
    buffer_kind = Kind.STATISTIC if is_torchs and is_a(module, _NormBase) else Kind.TENSOR
    buffers = attributes.get("_buffers", {})
    if not isinstance(buffers, dict):  # a scripted module's
        buffers = dict(buffers.items())
    for name in buffers:
        yield _tensor_state(buffer_kind, f"{owner}.{name}", buffers, name)
    for name, weight in attributes.get("_parameters", {}).items():
        if weight is not None:  # FSDP swaps weights in their module, so this one is held
            held = {name: weight}
            yield State(Kind.TENSOR, f"{owner}.{name}", partial(_identity, held, name))
    for name, value in attributes.items():
        if is_a(value, torch.Tensor) and not value.requires_grad:
            yield _tensor_state(Kind.TENSOR, f"{owner}.{name}", attributes, name)
        elif type(value) in (int, float) and not is_torchs:
            yield State(Kind.NUMBER, f"{owner}.{name}", partial(attributes.get, name))


def _tensor_state(kind: Kind, name: str, holder: Mapping[str, Any], key: str) -> State:
    return State(kind, name, partial(_identity, holder, key), partial(_some_bytes, holder, key))


def _identity(holder: Mapping[Any, Any], key: object) -> object:
    """Changes when the tensor is replaced, or is written to in a way that autograd sees."""
    tensor = holder.get(key)
    if not isinstance(tensor, torch.Tensor):
        return None
    return _Same(tensor), 0 if tensor.is_inference() else tensor._version


class _Same:
    """Equal only to a wrapper of the very same object, whose address it keeps from being reused."""

    def __init__(self, wrapped: object) -> None:
        self._wrapped = wrapped

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._wrapped is self._wrapped

    def __hash__(self) -> int:
        return id(self._wrapped)


def _some_bytes(holder: Mapping[str, Any], key: str) -> torch.Tensor | None:
    tensor = holder.get(key)
    tensor = getattr(tensor, "_local_tensor", tensor)
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
        return None
    has_values = tensor.numel() and not tensor.is_meta and tensor.untyped_storage().size()
    if not has_values or tensor.is_quantized or not tensor.is_contiguous():
        return None
    stride = -(-tensor.numel() // _COMPARED_VALUES)
    sampled = tensor.detach().view(-1)[::stride]
    return sampled.new_empty(sampled.shape).copy_(sampled).view(torch.uint8)
