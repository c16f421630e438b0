"""Takes a microbatch apart by sample. It is tensors, in any nest of mappings, lists and tuples."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch


class NotByRow(Exception):
    """It cannot be told which part of a microbatch belongs to which sample."""


def count_samples(batch: object) -> int:
    tensors = tensors_of(batch)
    lengths = {len(tensor) if tensor.dim() else 0 for tensor in tensors}
    if len(lengths) != 1 or not all(lengths):
        raise NotByRow("a microbatch's tensors do not all have one row for each sample")
    if any(t.requires_grad or t.layout != torch.strided or t.is_nested for t in tensors):
        raise NotByRow("a microbatch holds a tensor that is sparse, nested or needs a gradient")
    return lengths.pop()


def tensors_of(batch: object) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _mapped(batch, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def rows_of(batch: object, start: int, stop: int) -> Any:
    return _mapped(batch, lambda tensor: tensor[start:stop])


def shaped_like(batch: object, tensors: Sequence[torch.Tensor]) -> Any:
    """Another rank's tensors in this one's structure, and on its devices."""
    given: Iterator[torch.Tensor] = iter(tensors)
    return _mapped(batch, lambda own: next(given).to(own.device))


def structure_of(batch: object) -> int:
    return zlib.crc32(repr(_mapped(batch, lambda tensor: (tensor.dtype, tensor.dim()))).encode())


def _mapped(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if value is None:
        return None
    if type(value) is torch.Tensor:
        return change(value)
    kind: Any = type(value)
    try:
        if isinstance(value, Mapping):
            return kind({key: _mapped(part, change) for key, part in value.items()})
        if isinstance(value, list | tuple):
            parts = [_mapped(part, change) for part in value]
            return kind(*parts) if hasattr(value, "_fields") else kind(parts)
    except TypeError:
        raise NotByRow(f"a microbatch holds a {kind.__name__}, which cannot be rebuilt") from None
    raise NotByRow(f"a microbatch holds a {kind.__name__}, and only plain tensors can be moved")
