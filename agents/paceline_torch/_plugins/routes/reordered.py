"""The route of `ReorderRing`: the job's own kind of transport, with the ring in another order.

Each operator has a rule that translates its roots, and the order of its parts. One with no rule
stays on the job's own connections. So do all-to-all, gather, scatter and transfers, whose pairs of
ranks no order would change.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._distributed_c10d import Store

from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes import known_values
from paceline_torch._plugins.routes.calls import (
    Call,
    group_operators,
    operator_named,
    unboxed,
    unknown_schema,
)
from paceline_torch._plugins.routes.connections import Connections
from paceline_torch._plugins.routes.moved import OverConnections

_SAME_IN_ANY_ORDER = {
    "async_op",
    "process_group",
    "reduce_op",
    "root_tensor",
    "sparse_indices",
    "timeout",
}


class Reordered(OverConnections):
    def __init__(
        self, group: Group, order: Sequence[int], device: torch.device, store: Store
    ) -> None:
        """`order` has the members' global ranks."""
        super().__init__(group, device, Connections(group, device, store, order))
        self._positions = group.positions_of(order)

    def takes(self, call: Call) -> bool:
        return call.operator.name in _RULES and super().takes(call)

    def begin(self, call: Call) -> Any:
        rule, _ = _RULES[call.operator.name]
        return rule(self, call)

    def start(self) -> None:
        super().start()
        has_roots = self.connections.backend.name() == "nccl"
        self.connections.try_out(lambda: known_values.check(self, has_roots))

    def _as_it_is(self, call: Call) -> Any:
        return self._begin_there(call)

    def _rooted(self, call: Call) -> Any:
        root = call["root_rank"]
        # torch itself rejects a root that the group does not have.
        position = self._positions.index(root) if 0 <= root < self.group.ranks else root
        return self._begin_there(call, root_rank=position)

    def _all_gather_lists(self, call: Call) -> Any:
        outputs = [self._in_order(parts) for parts in call["output_tensors"]]
        return self._begin_there(call, output_tensors=outputs)

    def _all_gather_many_lists(self, call: Call) -> Any:
        return self._begin_there(call, output_lists=self._in_order(call["output_lists"]))

    def _all_gather_flat(self, call: Call) -> Any:
        return self._all_gather(call, call["output_tensor"], call["input_tensor"])

    def _all_gather_many_flat(self, call: Call) -> Any:
        """Only one Work can be returned. On NCCL the last one covers the others."""
        pairs = zip(call["outputs"], call["inputs"], strict=True)
        *others, last = [self._all_gather(call, output, own) for output, own in pairs]
        if self.connections.backend.name() != "nccl":
            for work in others:
                unboxed(work).wait()
        return last

    def _all_gather(self, call: Call, output: torch.Tensor, own: torch.Tensor) -> Any:
        parts = [self._in_order(self._parts(output))]
        operator = operator_named("allgather_")
        return self._begin_there(call, operator, output_tensors=parts, input_tensors=[_flat(own)])

    def _reduce_scatter_lists(self, call: Call) -> Any:
        inputs = [self._in_order(parts) for parts in call["input_tensors"]]
        return self._begin_there(call, input_tensors=inputs)

    def _reduce_scatter_flat(self, call: Call) -> Any:
        return self._begin_there(call, input_tensor=self._copy_in_order(call["input_tensor"]))

    def _reduce_scatter_many_flat(self, call: Call) -> Any:
        return self._begin_there(call, inputs=list(map(self._copy_in_order, call["inputs"])))

    def _copy_in_order(self, whole: torch.Tensor) -> torch.Tensor:
        return torch.cat(self._in_order(self._parts(whole))).view(whole.shape)

    def _parts(self, whole: torch.Tensor) -> Sequence[torch.Tensor]:
        return _flat(whole).tensor_split(self.group.ranks)

    def _in_order(self, parts: Sequence[Any]) -> list[Any]:
        """torch itself rejects a list of the wrong length."""
        if len(parts) != self.group.ranks:
            return list(parts)
        return [parts[position] for position in self._positions]


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """Through `data`, so that autograd neither follows it nor sees it change."""
    return tensor.data.view(-1)


_RULES: dict[str, tuple[Callable[[Reordered, Call], Any], set[str]]] = {
    "allreduce_": (Reordered._as_it_is, {"tensors"}),
    "allreduce_coalesced_": (Reordered._as_it_is, {"tensors"}),
    "broadcast_": (Reordered._rooted, {"tensors", "root_rank"}),
    "reduce_": (Reordered._rooted, {"tensors", "root_rank"}),
    "allgather_": (Reordered._all_gather_lists, {"output_tensors", "input_tensors"}),
    "allgather_coalesced_": (Reordered._all_gather_many_lists, {"output_lists", "input_list"}),
    "_allgather_base_": (Reordered._all_gather_flat, {"output_tensor", "input_tensor"}),
    "allgather_into_tensor_coalesced_": (Reordered._all_gather_many_flat, {"outputs", "inputs"}),
    "reduce_scatter_": (Reordered._reduce_scatter_lists, {"output_tensors", "input_tensors"}),
    "_reduce_scatter_base_": (Reordered._reduce_scatter_flat, {"output_tensor", "input_tensor"}),
    "reduce_scatter_tensor_coalesced_": (
        Reordered._reduce_scatter_many_flat,
        {"outputs", "inputs"},
    ),
}
"""Each operator's rule, and the parameters that the rule knows of."""


def check_schemas() -> None:
    """Raises DirectiveError if this torch gives an operator other parameters than its rule's."""
    for operator in group_operators():
        if operator.name in _RULES:
            _, known = _RULES[operator.name]
            if known != set(operator.parameters) - _SAME_IN_ANY_ORDER:
                raise unknown_schema(operator)
