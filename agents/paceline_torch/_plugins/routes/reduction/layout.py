"""Where each gradient lies in DDP's buckets, so that no block of values spans two of them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from paceline_torch._plugins.routes.reduction.fixed_point import BLOCK

Boundaries = dict[int, set[int]]
"""By a bucket's size, the offsets at which its gradients end.

A rank that has joined sends other tensors than the buckets themselves, so only the size tells them
apart. Buckets of one size pool their boundaries, which at worst cuts a block in two.
"""


class Span(NamedTuple):
    """A run of a bucket's values that begins with a block of its own."""

    in_bucket: slice
    in_blocks: slice


def spans(size: int, boundaries: Collection[int]) -> Iterator[Span]:
    """Cuts a bucket wherever a gradient ends in the middle of a block."""
    cuts = [0]
    for boundary in sorted(boundaries):
        if boundary < size and (boundary - cuts[-1]) % BLOCK:
            cuts.append(boundary)
    first = 0
    for start, end in pairwise([*cuts, size]):
        yield Span(slice(start, end), slice(first, first + end - start))
        first += whole_blocks(end - start)


def whole_blocks(values: int) -> int:
    """That number of values, rounded up to whole blocks."""
    return -(-values // BLOCK) * BLOCK


def read_boundaries(model: DistributedDataParallel) -> Boundaries:
    """Call it between steps, since it takes the reducer's lock. Sparse buckets are left out."""
    with _WithoutCopies():  # type: ignore[no-untyped-call]
        buckets = model.reducer._get_zeros_like_grad_buckets()
    boundaries = defaultdict[int, set[int]](set)
    for bucket in buckets:
        ends = list(accumulate(weight.numel() for weight in bucket.parameters()))
        if ends[-1] == bucket.buffer().numel():
            boundaries[ends[-1]].update(ends)
    return dict(boundaries)


class _WithoutCopies(TorchDispatchMode):
    """The reducer shows its buckets only as zeroed copies, for which a GPU may have no room."""

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is torch.ops.aten.zeros_like.default:
            return args[0]
        return func(*args, **(kwargs or {}))
