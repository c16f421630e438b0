"""What rebalancing needs to know of a data-parallel model. Some of it is private to torch."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def unwrapped(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)  # torch.compile's wrapper


def without_sync(model: nn.Module) -> AbstractContextManager[object]:
    """FSDP is left as the job has set it, since skipping its reductions costs memory."""
    inner = unwrapped(model)
    return inner.no_sync() if isinstance(inner, DistributedDataParallel) else nullcontext()


def is_joinable(model: nn.Module | None) -> bool:
    return isinstance(model, DistributedDataParallel) and model._join_config.enable


def data_parallel_groups(model: nn.Module) -> list[Any]:
    """Those over which it averages gradients. Empty unless they are averaged over all ranks."""
    if isinstance(model, DistributedDataParallel):
        whole = model.process_group.size() == dist.get_world_size()
        return [model.process_group] * whole
    meshes = {group.mesh_info.mesh for part in model.modules() for group in _fsdp_groups(part)}
    if any(mesh.size() != dist.get_world_size() for mesh in meshes):
        return []
    return [group for mesh in meshes for group in mesh.get_all_groups()]


def _fsdp_groups(module: Any) -> list[Any]:
    """The module's FSDP2 parameter groups, if it has any."""
    if not hasattr(module, "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return list(filter(None, [state._fsdp_param_group]))
