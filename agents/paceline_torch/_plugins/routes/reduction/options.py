"""adapt_reduction(), by which a script sets how its gradients may be summed in the network."""

from typing import Literal

import torch
from torch.nn.parallel import DistributedDataParallel

from paceline_torch._c10d import from_every_rank
from paceline_torch._observe import turn_on
from paceline_torch._plugins.routes.reduction.fixed_point import INTEGERS
from paceline_torch._plugins.routes.reduction.timed import options


def adapt_reduction(
    model: DistributedDataParallel, *, bits: Literal[16, 32] = 32, collnet: bool = True
) -> None:
    """Set how Paceline may move this model's all-reduce into the network.

    An instrumented job needs it only for its options. Call it on every rank. It also gives
    Paceline all that `observe()` does, and outside a TrainingJob it does nothing.

    Args:
        model: It must be the job's only one, span all ranks, and have no communication hook.
        bits: The size of a value on its way to an aggregator. 16 halves the traffic, and is
            much coarser.
        collnet: Whether the switches may sum them, through SHARP, where the Fabric offers that.
    """
    inner = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if not isinstance(inner, DistributedDataParallel):
        raise TypeError(
            f"adapt_reduction() takes a DistributedDataParallel, not {type(inner).__name__}"
        )
    if bits not in INTEGERS:
        raise ValueError(f"bits must be 16 or 32, not {bits!r}")

    everyone = from_every_rank((bits, collnet), torch.device(inner.device))
    if any(theirs != (bits, collnet) for theirs in everyone):
        raise ValueError("all ranks must give adapt_reduction() the same bits and collnet")
    options.bits, options.allows_collnet = bits, collnet
    turn_on()
