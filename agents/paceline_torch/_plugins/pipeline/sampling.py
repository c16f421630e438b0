"""What is too costly to learn at every step: an operation's memory, and the state that it moves."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from paceline.pipeline import Operation
from paceline_torch._failsafe import guarded
from paceline_torch._measure.timing import capturing
from paceline_torch._plugins.pipeline.memory import allocated_bytes
from paceline_torch._plugins.pipeline.state import Kind, State, find_state

_MEASURED_MICROBATCHES = 4
_LONGEST_NAME = 80
_RANDOM = (
    "a rank draws random numbers in more than one place, as dropout on two of its stages does, "
    "and another order would change them"
)

_Place = tuple[int, Operation]
"""A stage and a kind of operation. Every order runs a place's microbatches in the same sequence."""


class _Reading(NamedTuple):
    mark: object
    values: torch.Tensor | None


class _Before(NamedTuple):
    readings: dict[State, _Reading]
    allocated_bytes: int


class Sample:
    """Observes the operations of one step on one rank."""

    def __init__(self, stages: Sequence[Any], device: torch.device, may_wait: bool = True) -> None:
        """Takes this rank's PipelineStage objects.

        Args:
            may_wait: Whether `order_dependence` may make the host wait for a GPU. If not, it misses
                a write to a buffer there that bypasses autograd's version counter.
        """
        self._device, self._last_stage = device, stages[0].num_stages - 1
        self._compares_values = may_wait or device.type == "cpu"
        self._roots: list[object] = [stage.submod for stage in stages]
        self._states: list[State] | None = None
        self._calls = Counter[tuple[int, Operation | None]]()
        self._grown = Counter[tuple[int, Operation | None]]()
        self._output_bytes: dict[int, int] = {}
        self._moved = defaultdict[State, set[_Place]](set)
        self._differed: dict[tuple[State, _Place], torch.Tensor] = {}
        """Whether a tensor's values have ever changed in a place. It stays on the device."""

    @property
    def order_dependence(self) -> str:
        """Why another order of this step's operations could change the job's numbers, or ""."""
        while self._differed:
            (state, place), differed = self._differed.popitem()
            if differed.item():
                self._moved[state].add(place)
        reasons = (_objection(state, places) for state, places in self._moved.items())
        return next(filter(None, reasons), "")

    @property
    def activation_bytes(self) -> dict[int, int]:
        """A stage that seems to take less than its output uses an allocator that cannot be read."""
        grown = self._grown
        sizes = {s: grown[s, Operation.FORWARD] + grown[s, None] for s in self._output_bytes}
        return {s: size for s, size in sizes.items() if size >= max(1, self._output_bytes[s])}

    def wrap(
        self, method: Callable[..., Any], stage: int, operation: Operation | None
    ) -> Callable[..., Any]:
        """Has the method observed. An operation of None is the loss."""
        if operation is None:
            self._roots.append(method)

        def sampled(*args: Any, **kwargs: Any) -> Any:
            self._calls[stage, operation] += 1
            before = self._before((args, kwargs))
            result = method(*args, **kwargs)
            if before:
                self._after(before, stage, operation, result)
            return result

        return sampled

    @guarded
    def _before(self, arguments: object) -> _Before | None:
        if capturing():
            return None
        if self._states is None:
            self._states = find_state([*self._roots, arguments], self._device)
        readings = {state: self._read(state) for state in self._states}
        return _Before(readings, allocated_bytes(self._device))

    @guarded
    def _after(self, before: _Before, stage: int, operation: Operation | None, result: Any) -> None:
        calls = self._calls[stage, operation]
        if calls <= _MEASURED_MICROBATCHES:
            self._note_memory(before, stage, operation, result)
        place = stage, operation or Operation.FORWARD
        # A first forward pass may fill a cache. In any order, it is the stage's first operation.
        is_first = calls == 1 and place[1] is Operation.FORWARD
        for state, reading in before.readings.items():
            if state.kind is Kind.GENERATOR or not is_first:
                self._note_move(state, place, reading)

    def _read(self, state: State) -> _Reading:
        return _Reading(state.read(), state.values() if self._compares_values else None)

    def _note_move(self, state: State, place: _Place, before: _Reading) -> None:
        after = self._read(state)
        if after.mark != before.mark:
            self._moved[state].add(place)
        elif before.values is not None and after.values is not None:
            if before.values.shape != after.values.shape:
                self._moved[state].add(place)
                return
            differs = (before.values != after.values).any()
            self._differed[state, place] = differs | self._differed.get((state, place), False)

    def _note_memory(
        self, before: _Before, stage: int, operation: Operation | None, result: Any
    ) -> None:
        # A first forward pass may also gather FSDP's weights. On the last stage all the others
        # may be upset by freeing them, so there it counts, which errs on the safe side.
        key = stage, operation
        if self._calls[key] > 1 or stage == self._last_stage:
            grown = allocated_bytes(self._device) - before.allocated_bytes
            self._grown[key] = max(self._grown[key], grown)
        if operation is Operation.FORWARD:
            outputs = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            self._output_bytes[stage] = sum(getattr(t, "_local_tensor", t).nbytes for t in outputs)


def _objection(state: State, places: set[_Place]) -> str:
    """Why state that moves in these places could end otherwise under another order, or ""."""
    if state.kind is Kind.GENERATOR:
        return _RANDOM if len(places) > 1 else ""
    if state.kind is Kind.NUMBER and len(places) == 1:
        return ""
    name = state.name[:_LONGEST_NAME]
    if any(operation is not Operation.FORWARD for _, operation in places):
        return (
            f"a backward pass changes {name}, as under activation checkpointing, "
            "and another order would change its value"
        )
    if len(places) > 1:
        return f"two stages on a rank change {name}, and another order would change its value"
    if state.kind is Kind.TENSOR:
        return f"a forward pass changes {name}, which a backward pass may read in another order"
    return ""
