"""adapt_reduction(), by which a script sets how its gradients may be summed in the network."""

import logging
import os
from typing import Literal

import torch
from torch.nn.parallel import DistributedDataParallel

from paceline.wire.channels import DIRECTIVE_FILE_ENV
from paceline_torch._c10d import from_every_rank, timeout_of
from paceline_torch._observe import turn_on
from paceline_torch._plugins.routes.reduction.collnet import NoCollNet, proven_collnet_group
from paceline_torch._plugins.routes.reduction.fixed_point import INTEGERS
from paceline_torch._plugins.routes.reduction.route import Reducing

log = logging.getLogger("paceline")


def adapt_reduction(
    model: DistributedDataParallel, *, bits: Literal[16, 32] = 32, collnet: bool = False
) -> None:
    """Set how Paceline may move this model's all-reduce into the network.

    An instrumented job needs it only for its options. Call it on every rank. It also gives
    Paceline all that `observe()` does, and outside a TrainingJob it does nothing.

    Args:
        model: It must be the job's only one, span all ranks, and have no communication hook.
        bits: The size of a value on its way to an aggregator. 16 halves the traffic, and is
            much coarser.
        collnet: Also make an NCCL group for SHARP. It is untested on that hardware.
    """
    inner = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if not isinstance(inner, DistributedDataParallel):
        raise TypeError(
            f"adapt_reduction() takes a DistributedDataParallel, not {type(inner).__name__}"
        )
    if bits not in INTEGERS:
        raise ValueError(f"bits must be 16 or 32, not {bits!r}")

    device = torch.device(inner.device)
    everyone = from_every_rank(((bits, collnet), DIRECTIVE_FILE_ENV in os.environ), device)
    if any(options != (bits, collnet) for options, _ in everyone):
        raise ValueError("all ranks must give adapt_reduction() the same bits and collnet")
    Reducing.bits, Reducing.collnet = bits, None
    if collnet and all(is_directed for _, is_directed in everyone):
        dtypes = {weight.dtype for weight in inner.parameters() if weight.requires_grad}
        try:
            timeout = timeout_of(inner.process_group, device)
            Reducing.collnet = proven_collnet_group(device, dtypes, timeout)
        except NoCollNet as reason:
            log.warning("Training without CollNet: %s.", reason)
    turn_on()
