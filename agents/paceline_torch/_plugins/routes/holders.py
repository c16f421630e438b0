"""Finds what ties a process group to its own connections, so that it must not be rerouted."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from paceline_torch import _patches
from paceline_torch._failsafe import guarded
from paceline_torch._measure.groups import Group, all_groups

_HOLDERS = {
    "register_mem_pool": "the job has registered buffers with its communicator",
    "_comm_ptr": "another library uses its communicator directly",
}


def install() -> None:
    for method, holder in _HOLDERS.items():
        name = f"torch.distributed.ProcessGroupNCCL.{method}"
        _patches.wrap(name, partial(_noting, holder=holder))


def why_unmovable(group: Group, device: torch.device) -> str:
    """Empty if the group may take another route."""
    if group.is_captured:
        return "a CUDA graph holds its collectives, and would replay them the old way"
    if group.holder:
        return group.holder
    backend = group.own._get_backend(device)
    kinds = dist.ProcessGroupGloo, getattr(dist, "ProcessGroupNCCL", None)
    if type(group.own) is not dist.ProcessGroup or type(backend) not in kinds:
        return f"its backend is a {type(backend).__name__}, and not plain gloo or NCCL"
    if group.own.name() == "nccl" and group.own._has_hooks():
        return "it has a hook that waits for the end of each collective"
    return ""


def groups_of(backend: Any) -> list[Group]:
    """The job's groups that have this NCCL backend."""
    found = []
    for group in all_groups():
        with suppress(RuntimeError):  # it has no backend for CUDA
            if group.own._get_backend(torch.device("cuda")) is backend:
                found.append(group)
    return found


def _noting(original: Any, holder: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        for group in guarded(groups_of)(self) or ():
            group.holder = holder
        return original(self, *args, **kwargs)

    return _patches.opaque(method)
