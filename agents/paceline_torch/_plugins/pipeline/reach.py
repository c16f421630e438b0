"""Finds the objects that a stage's code can reach, without running any of that code.

It follows references outward: attributes, containers, closures, hooks, and the globals that each
function names. A search of the whole heap would take seconds, and would also find what only other
threads use, such as a data loader's generator.
"""

import gc
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

_MOST_OBJECTS, _MOST_ITEMS = 200_000, 4096
"""A model may refer to a whole data set. The nearest objects are visited first."""
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "paceline", "paceline_torch"}
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, FrameType, CodeType})


def reachable(roots: Iterable[object]) -> Iterator[object]:
    """Each object once, nearest first."""
    seen: dict[int, object] = {}
    waiting = deque(roots)
    while waiting and len(seen) < _MOST_OBJECTS:
        found = waiting.popleft()
        if id(found) not in seen:
            seen[id(found)] = found
            yield found
            waiting.extend(each for each in _referents(found) if type(each) not in _ATOMS)


def globals_of_job(kinds: tuple[type, ...]) -> Iterator[object]:
    """The module-level objects of these kinds, which code may reach without naming them."""
    for name, module in sys.modules.copy().items():
        if type(module) is ModuleType and not is_library(name):
            yield from (each for each in vars(module).copy().values() if is_a(each, kinds))


def is_a(found: object, kinds: type | tuple[type, ...]) -> bool:
    """Unlike `isinstance`, it does not ask for `__class__`, which would wake a lazy proxy."""
    return issubclass(type(found), kinds)


def is_library(module_name: object) -> bool:
    """Whether the module is Python's, torch's, numpy's or Paceline's, and so not the job's."""
    return isinstance(module_name, str) and module_name.partition(".")[0] in _LIBRARIES


def _referents(found: Any) -> Iterable[object]:
    kind = type(found)
    if kind is FunctionType:
        return _used_by_function(found)
    if is_a(found, ModuleType):  # only its attributes that a function names are followed
        return ()
    if is_a(found, type):
        is_jobs = not is_library(vars(found).get("__module__", "builtins"))
        return [*vars(found).values(), *found.__bases__] if is_jobs else ()
    if is_a(found, torch.Tensor):
        return _held_by_tensor(found)
    if kind is weakref.ref:
        return [found()]
    if kind is ContextVar:
        return [found.get(None)]
    if kind in (list, tuple):
        return list(islice(found, _MOST_ITEMS))
    if str(kind.__module__).partition(".")[0] in ("paceline", "paceline_torch", "logging"):
        return ()
    return [kind, *gc.get_referents(found)[:_MOST_ITEMS]]


def _held_by_tensor(tensor: torch.Tensor) -> list[object]:
    with torch._C.DisableTorchFunction():
        return [vars(tensor), tensor._backward_hooks, tensor._post_accumulate_grad_hooks]


def _used_by_function(function: FunctionType) -> list[object]:
    used = [function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]
    if is_library(function.__globals__.get("__name__")):
        return [*used]
    names = set(_names_in(function.__code__))
    return [*used, *_named(names, [function.__globals__, sys.modules])]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _named(names: set[str], namespaces: list[dict[str, Any]]) -> Iterator[object]:
    """What the names mean in these namespaces, and in the job's modules that they lead to."""
    entered: set[int] = set()
    while namespaces:
        namespace = namespaces.pop()
        for found in map(namespace.get, names):
            if type(found) is not ModuleType:
                yield found
            elif id(found) not in entered and not is_library(vars(found).get("__name__")):
                entered.add(id(found))
                namespaces.append(vars(found))
