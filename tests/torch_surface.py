"""A snapshot of everything in torch that a library could change, to compare with a later one."""

import sys
from pkgutil import resolve_name

import torch

from paceline_torch import _patches

_HOOK_REGISTRIES = {
    "register_optimizer_step_pre_hook": "_global_optimizer_pre_hooks",
    "register_optimizer_step_post_hook": "_global_optimizer_post_hooks",
    "register_graph_capture_start_hook": "_global_capture_start_hooks",
    "register_graph_capture_end_hook": "_global_capture_end_hooks",
    "register_graph_replay_start_hook": "_global_replay_start_hooks",
    "register_graph_replay_end_hook": "_global_replay_end_hooks",
}


class Snapshot:
    def __init__(self):
        self._held = []
        """Every object whose id is noted, so that no id is used again."""
        self.entries = {}
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "torch" and module is not None:
                self._add_members(name, module)
        for name in torch._C._dispatch_get_all_op_names():
            self.entries[name] = torch._C._dispatch_dump(name)
        for config in torch._dynamo.config, torch._inductor.config, torch._functorch.config:
            for key, value in config.get_config_copy().items():
                is_plain = isinstance(value, str | int | float | None)
                size = len(value) if isinstance(value, set | list | dict) else None
                self.entries[f"{config.__name__}.{key}"] = value if is_plain else size

    def changes_since(self, earlier):
        """What has been replaced, filled or removed, and what has been added to a class."""
        changed = {name for name, was in earlier.entries.items() if self.entries.get(name) != was}
        owners = {name.rpartition(".")[0] for name in earlier.entries}
        added = self.entries.keys() - earlier.entries.keys()
        return changed | {name for name in added if self._is_foreign(name, owners)}

    def _is_foreign(self, name, owners):
        """torch itself adds operators and submodules to its namespaces as they are first used."""
        owner, _, member = name.rpartition(".")
        is_lazy = name in sys.modules or name.startswith(("torch.ops.", "torch._ops."))
        return owner in owners and not is_lazy and member != "__warningregistry__"

    def _add_members(self, prefix, owner):
        for key, value in list(vars(owner).items()):
            name, kind = f"{prefix}.{key}", type(value)
            self._held.append(value)
            self.entries[name] = id(value), self._callables_in(value)
            if issubclass(kind, type) and not isinstance(owner, type):
                self._add_members(name_of(value), value)
            elif issubclass(kind, torch._ops._OpNamespace | torch._ops.OpOverloadPacket):
                self._add_members(f"torch.ops.{name.removeprefix('torch.ops.')}", value)
            elif issubclass(kind, torch._ops.OpOverload) and name.startswith("torch.ops."):
                self.entries[name] = id(value), id(value._op), hash(value), len(value.py_kernels)

    def _callables_in(self, value):
        if not issubclass(type(value), dict | list | set) or len(value) > 64:
            return None
        members = dict.values(value) if isinstance(value, dict) else value
        found = [member for member in members if callable(member)]
        self._held.extend(found)
        return frozenset(map(id, found))


def name_of(owner):
    is_class = isinstance(owner, type)
    return f"{owner.__module__}.{owner.__qualname__}" if is_class else owner.__name__


def listed_changes():
    """The entries of a snapshot that `_patches.py` allows to change."""
    allowed = set(_patches.KERNELS)
    operators = torch._C._dispatch_get_all_op_names()
    allowed |= {name for name in operators if name.startswith(tuple(_patches.ROUTING_KERNELS))}
    for name in filter(_patches.is_in_torch, _patches.WRAPPED):
        owner, _, member = name.rpartition(".")
        allowed.add(f"{name_of(resolve_name(owner))}.{member}")
    for name in _patches.HOOKS:
        module, _, function = name.rpartition(".")
        allowed.add(f"{module}.{_HOOK_REGISTRIES[function]}")
    return allowed
