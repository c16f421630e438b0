"""Finds the process's DDP and FSDP2 models, and changes their groups. It is private to torch."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from paceline_torch._c10d import is_destroyed
from paceline_torch._measure.ddp import ddp_models, has_hook, hooked_models
from paceline_torch._measure.groups import Group, group_for
from paceline_torch._plugins.routes.stand_in import StandIn

_MESH_GROUPS = "shard_process_group", "replicate_process_group"

_given = WeakKeyDictionary[DistributedDataParallel, Any]()
"""A built-in hook keeps its reducer's group for good, but not that group's Python object."""


@dataclass(frozen=True)
class Survey:
    """What is known of the models. It keeps nothing alive, and any thread may read it."""

    groups: tuple[Group, ...] = ()
    """In the same order on all ranks."""
    obstacle: str = ""
    ddp_values: int = 0
    """The gradients' count, if there is just one model, which is DDP over all ranks."""


def count_models() -> int:
    return len(ddp_models) + len(_composed_modules())


def has_ended(group: Group) -> bool:
    """Whether the job has destroyed the group."""
    try:
        return is_destroyed(group.own)
    except RuntimeError:
        return True


def any_hooks() -> bool:
    return bool(hooked_models)


def survey_models() -> Survey:
    ddp, fsdp = list(ddp_models), _all_fsdp_groups()
    used = [model.process_group for model in ddp] + [group for *_, group in _mesh_groups(fsdp)]
    own = (getattr(group, "stands_in_for", group) for group in used)
    groups = {group_for(group) for group in own if not is_destroyed(group)}
    obstacle, values = "", 0
    if any(not hasattr(model, "reducer") or model in hooked_models for model in ddp):
        obstacle = "the model has a communication hook of its own"
    elif any(map(_has_own_collectives, fsdp)):
        obstacle = "the model gives FSDP collectives of its own"
    elif len(ddp) == 1 and not fsdp and used[0].size() == dist.get_world_size():
        values = sum(weight.numel() for weight in ddp[0]._module_parameters if weight.requires_grad)
    return Survey(tuple(sorted(filter(None, groups), key=lambda g: g.name)), obstacle, values)


def use_groups(stand_ins: Mapping[Group, StandIn]) -> None:
    """Gives each model its group's stand-in, or else its own group back. Call it between steps."""

    def chosen(group: Any) -> Any:
        own = getattr(group, "stands_in_for", group)
        return stand_ins.get(known, own) if (known := group_for(own)) else own

    for model in list(ddp_models):
        if hasattr(model, "reducer"):
            group = chosen(model.process_group)
            model.reducer._update_process_group(group)
            if isinstance(group, StandIn):
                group.ddp_models.add(model)
            if not has_hook(model):
                _given[model] = group
    for mesh_info, name, group in list(_mesh_groups(_all_fsdp_groups())):
        setattr(mesh_info, name, chosen(group))


def fsdp_groups(module: Any) -> list[Any]:
    """The module's FSDP2 parameter groups, if it has any."""
    if not hasattr(module, "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return list(filter(None, [state._fsdp_param_group]))


def _composed_modules() -> Mapping[Any, object]:
    states = sys.modules.get("torch.distributed._composable_state")
    return getattr(states, "_module_state_mapping", {})


def _all_fsdp_groups() -> list[Any]:
    return [group for module in list(_composed_modules()) for group in fsdp_groups(module)]


def _mesh_groups(fsdp: list[Any]) -> Iterator[tuple[Any, str, Any]]:
    for parameters in fsdp:
        for name in _MESH_GROUPS:
            if (group := getattr(parameters.mesh_info, name, None)) is not None:
                yield parameters.mesh_info, name, group


def _has_own_collectives(parameters: Any) -> bool:
    ways = (getattr(parameters, f"_{name}_comm", None) for name in ("all_gather", "reduce_scatter"))
    return any(way and not type(way).__name__.startswith("Default") for way in ways)
