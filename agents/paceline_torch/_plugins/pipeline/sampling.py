"""What is too costly to learn at every step: an operation's memory, and whether it is random."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from paceline.pipeline import Operation
from paceline_torch._failsafe import guarded
from paceline_torch._plugins.pipeline.memory import allocated_bytes

_SAMPLED_MICROBATCHES = 4
_RANDOM = (
    "a rank draws random numbers in more than one place, as dropout on two of its stages does, "
    "and another order would change them"
)


class Sample:
    """Of one step on one rank."""

    def __init__(self, stages: Sequence[Any], device: torch.device) -> None:
        """`stages` are this rank's PipelineStage objects."""
        self._device, self._last_stage = device, stages[0].num_stages - 1
        self._calls = Counter[tuple[int, Operation | None]]()
        self._grown = Counter[tuple[int, Operation | None]]()
        self._output_bytes: dict[int, int] = {}
        self._drawing: set[tuple[int, Operation]] = set()

    @property
    def order_dependence(self) -> str:
        """Why another order of this step's operations could change the job's numbers, or ""."""
        return _RANDOM if len(self._drawing) > 1 else ""

    @property
    def activation_bytes(self) -> dict[int, int]:
        """A stage that seems to take less than its output uses an allocator that cannot be read."""
        grown = self._grown
        sizes = {s: grown[s, Operation.FORWARD] + grown[s, None] for s in self._output_bytes}
        return {s: size for s, size in sizes.items() if size >= max(1, self._output_bytes[s])}

    def wrap(
        self, method: Callable[..., Any], stage: int, operation: Operation | None
    ) -> Callable[..., Any]:
        def sampled(*args: Any, **kwargs: Any) -> Any:
            self._calls[stage, operation] += 1
            if self._calls[stage, operation] > _SAMPLED_MICROBATCHES:
                return method(*args, **kwargs)
            before = self._look()
            result = method(*args, **kwargs)
            self._compare(before, stage, operation, result)
            return result

        return sampled

    @guarded
    def _look(self) -> tuple[object, int]:
        states = [torch.get_rng_state()]
        if self._device.type == "cuda":
            states.append(torch.cuda.get_rng_state(self._device))
        generators = hash((random.getstate(), *(tuple(state.tolist()) for state in states)))
        return generators, allocated_bytes(self._device)

    @guarded
    def _compare(
        self,
        before: tuple[object, int] | None,
        stage: int,
        operation: Operation | None,
        result: Any,
    ) -> None:
        if not before or not (after := self._look()):
            return
        if after[0] != before[0]:
            self._drawing.add((stage, operation or Operation.FORWARD))
        # A first forward pass may also gather FSDP's weights. On the last stage all the others
        # may be upset by freeing them, so there it counts, which errs on the safe side.
        key = stage, operation
        if self._calls[key] > 1 or stage == self._last_stage:
            self._grown[key] = max(self._grown[key], after[1] - before[1])
        if operation is Operation.FORWARD:
            outputs = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            self._output_bytes[stage] = sum(getattr(t, "_local_tensor", t).nbytes for t in outputs)
