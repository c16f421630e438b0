"""One call of a `c10d::` operator, as a kernel sees it. Every collective and transfer is one."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from paceline.wire.directive import DirectiveError
from paceline_torch import _patches
from paceline_torch._measure import collectives

TRANSFER_OPERATORS = frozenset({"send", "recv_", "recv_any_source_"})

_RENAMED = {"asyncOp": "async_op"}
_NO_TIMEOUT = -1
_ABSENT_ARGUMENTS = {"async_op": True, "timeout": _NO_TIMEOUT}
"""What an operator does if its schema lacks these."""
_RUNNERS_OF_DDPS_REDUCER = "torch/autograd/graph.py", "torch/nn/parallel/distributed.py"

_asked = threading.local()
"""Its `reduction` is that of the ProcessGroup method which this thread is in."""


@dataclass(frozen=True)
class Operator:
    name: str
    overload: Any
    parameters: tuple[str, ...]
    defaults: dict[str, Any]
    returns_tensors: bool
    """Whether it returns its first argument beside its Work."""

    @property
    def has_usual_result(self) -> bool:
        schema = self.overload._schema
        *tensors, work = (str(each.type) for each in schema.returns)
        return work.endswith(".Work") and tensors in ([], [str(schema.arguments[0].type)])


@cache
def operator_named(name: str) -> Operator:
    overload = getattr(torch.ops.c10d, name).default
    arguments = overload._schema.arguments
    parameters = tuple(_RENAMED.get(argument.name, argument.name) for argument in arguments)
    defaults = _ABSENT_ARGUMENTS | {
        parameter: argument.default_value
        for parameter, argument in zip(parameters, arguments, strict=True)
        if argument.has_default_value()
    }
    return Operator(name, overload, parameters, defaults, len(overload._schema.returns) == 2)


def group_operators() -> list[Operator]:
    """All in this torch that begin something in a process group, and do not wait for it."""
    qualified = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    names = sorted(name for space, _, name in qualified if space == "c10d" and "." not in name)
    operators = map(operator_named, names)
    return [
        each
        for each in operators
        if "process_group" in each.parameters and each.overload._schema.returns
    ]


def unknown_schema(operator: Operator) -> DirectiveError:
    return DirectiveError(f"unfit: c10d::{operator.name} has an unknown schema in this torch")


def note_reductions() -> None:
    """In torch 2.8 a kernel cannot tell a sum from a maximum, so the methods note which it is."""
    boxed: Any = torch._C._get_custom_class_python_wrapper("c10d", "ReduceOp")
    if "op" in boxed()._method_names():
        return
    for method, operation in _patches.GROUP_METHODS.items():
        if operation in ("all_reduce", "reduce_scatter"):
            _patches.wrap(f"torch.distributed.ProcessGroup.{method}", _noting_reduction)


def _noting_reduction(original: Any) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        given = (getattr(value, "reduceOp", value) for value in (*args, *kwargs.values()))
        kinds = dist.ReduceOp, dist.ReduceOp.RedOpType
        asked = next((each for each in given if type(each) in kinds), dist.ReduceOp.SUM)
        _asked.reduction = getattr(asked, "op", asked)
        return original(*args, **kwargs)

    return _patches.opaque(method)


class Call:
    """A Work is passed around as the dispatcher has it, boxed."""

    def __init__(self, operator: Operator, keys: Any, values: tuple[Any, ...], caller: str) -> None:
        """The dispatcher leaves out the last `values` if they are the defaults.

        Args:
            keys: The dispatch keys that lead to torch's own kernel.
            caller: The file of the innermost Python frame. Empty if there is none.
        """
        self.operator, self.caller, self._keys = operator, caller, keys
        self.arguments = operator.defaults | dict(zip(operator.parameters, values, strict=False))

    def __getitem__(self, parameter: str) -> Any:
        return self.arguments[parameter]

    @property
    def reduction(self) -> Any:
        """A `ReduceOp.RedOpType`, or None if this torch does not tell."""
        if hasattr(self["reduce_op"], "op"):
            return dist.ReduceOp.RedOpType(self["reduce_op"].op())
        if self.is_from_ddps_reducer:
            return dist.ReduceOp.SUM
        return getattr(_asked, "reduction", None) if self.is_from_python else None

    @property
    def timeout(self) -> timedelta | None:
        return timedelta(milliseconds=self["timeout"]) if self["timeout"] > 0 else None

    @property
    def is_from_ddps_reducer(self) -> bool:
        """The reducer is in C++. Only the autograd engine runs it, or DDP for a joined rank."""
        return not self.caller or self.caller.endswith(_RUNNERS_OF_DDPS_REDUCER)

    @property
    def is_from_python(self) -> bool:
        """Whether Python has called a method of the group, and so is given the Work."""
        return self.caller == collectives.__file__

    def begin(self, operator: Operator | None = None, **changes: Any) -> Any:
        """Runs torch's own kernel, of this operator or of another, and returns its Work."""
        operator, arguments = operator or self.operator, self.arguments | changes
        values = (arguments[parameter] for parameter in operator.parameters)
        result = operator.overload.redispatch(self._keys, *values)
        return result[1] if operator.returns_tensors else result

    def result(self, work: Any) -> Any:
        """What the operator returns, given its Work."""
        return (self[self.operator.parameters[0]], work) if self.operator.returns_tensors else work


def unboxed(work: Any) -> Any:
    """None for a collective that NCCL has run on the caller's own stream."""
    return dist.Work.unbox(work)
