"""The DDP model whose buckets may go to aggregators."""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from paceline_torch._measure import ddp


def sole_ddp_model() -> DistributedDataParallel | None:
    """The process's only DDP model, if it spans all ranks and has no communication hook."""
    models = list(ddp.ddp_models)
    if len(models) != 1:
        return None
    (model,) = models
    if not hasattr(model, "reducer") or model in ddp.hooked_models:
        return None
    return model if model.process_group.size() == dist.get_world_size() else None


def gradient_values(model: DistributedDataParallel) -> int:
    return sum(weight.numel() for weight in model._module_parameters if weight.requires_grad)
