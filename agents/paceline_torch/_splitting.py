"""Tells when torch's backward pass in two halves gives what a whole one would."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch.autograd.graph import Node

# These can run backward only once, or only through backward() itself.
_INDIVISIBLE = {"CheckpointFunctionBackward", "CompiledFunctionBackward"}


def splits_soundly(
    outputs: Sequence[torch.Tensor], inputs: Sequence[object], weights: Iterable[torch.Tensor]
) -> bool:
    """torch's second half resumes at the point where a weight joins the path from an input.

    It misses, in silence, a weight that never joins, and trips over one that joins twice.
    """
    roots = [output.grad_fn for output in outputs if output.requires_grad]
    users = _users_of_each_node(filter(None, roots))
    leaves = {id(node.variable): node for node in users if hasattr(node, "variable")}

    on_path: set[Node] = set()
    pending = [leaves[id(value)] for value in inputs if id(value) in leaves]
    while pending:
        if (node := pending.pop()) not in on_path:
            on_path.add(node)
            pending += users[node]

    return (
        on_path.issuperset(roots)
        and leaves.keys() <= {*map(id, inputs), *map(id, weights)}
        and all(len(users[node]) == 1 for node in users.keys() - on_path)
        and not any(node.name() in _INDIVISIBLE for node in users)
    )


def _users_of_each_node(roots: Iterable[Node]) -> dict[Node, list[Node]]:
    users = defaultdict[Node, list[Node]](list, {root: [] for root in roots})
    pending = list(users)
    while pending:
        user = pending.pop()
        for node, _ in user.next_functions:
            if node is not None:
                if node not in users:
                    pending.append(node)
                users[node].append(user)
    return users
