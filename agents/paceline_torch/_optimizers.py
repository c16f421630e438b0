"""Finds training steps among the calls to optimizers, which come wrapped, chained and many."""

from typing import NamedTuple
from weakref import ref

import torch
from torch.optim import Optimizer

_MOST_WRAPPERS = 6
_MOST_UPDATES_A_STEP = 2**14


def hooked_optimizers(wrapper: object, depth: int = 0) -> list[Optimizer]:
    """The optimizers in a wrapper whose `step()` runs torch's hooks, under whatever names."""
    held = getattr(wrapper, "__dict__", {})
    # Accelerate's wrapper is an Optimizer by descent only, and has no hooks of its own.
    if isinstance(wrapper, Optimizer) and "_optimizer_step_pre_hooks" in held:
        return [wrapper]
    if depth == _MOST_WRAPPERS:
        return []
    if isinstance(wrapper, list | tuple):
        parts = list(wrapper)
    elif isinstance(wrapper, dict):
        parts = list(wrapper.values())
    else:
        parts = list(held.values()) if not depth or hasattr(type(wrapper), "step") else []
    return [found for part in parts for found in hooked_optimizers(part, depth + 1)]


def first_weight(optimizer: Optimizer) -> torch.Tensor | None:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return next(weights, None)


class Update(NamedTuple):
    """One call of an optimizer's `step()`. ZeRO makes one for each group of weights."""

    optimizer: ref[Optimizer]
    key: tuple[int, int]
    """The ids of the optimizer and its first weight. torch cannot swap a weakly held tensor."""

    @classmethod
    def of(cls, optimizer: Optimizer) -> "Update":
        return cls(ref(optimizer), (id(optimizer), id(first_weight(optimizer))))


class StepFinder:
    """Tells which updates mark a training step: those that repeat an update of the last one.

    An optimizer that repeats with no communication in between, in a job whose steps do
    communicate, trains something that is this rank's alone. It marks no step.
    """

    def __init__(self) -> None:
        self._first: Update | None = None
        self._traffic_at: dict[tuple[int, int], int] = {}
        """For each update since the last mark, how much the rank had communicated by then."""
        self._steps_communicate = False
        self._is_inside = False
        self._calls = 0
        self._calls_in_last_step = 0

    def marks_step(self, update: Update, traffic: int) -> bool:
        """Call it before each update. `traffic` counts the rank's collectives and transfers."""
        is_nested = self._is_inside  # as when a container steps its parts
        self._is_inside = True
        marks = not is_nested and self._repeats(update, traffic)
        if marks:
            self._steps_communicate = traffic != min(self._traffic_at.values(), default=0)
            self._first = update
            self._traffic_at.clear()
            self._calls_in_last_step = self._calls
            self._calls = 0
        self._traffic_at[update.key] = traffic
        return marks

    def was_last_update(self) -> bool:
        """Call it after each update. A step is taken to have as many as the step before."""
        self._is_inside = False
        self._calls += 1
        return self._calls == self._calls_in_last_step

    def _repeats(self, update: Update, traffic: int) -> bool:
        first = self._first
        if not first or first.optimizer() is None or first.key == update.key:
            return True
        if update.key not in self._traffic_at:
            return len(self._traffic_at) >= _MOST_UPDATES_A_STEP
        return traffic != self._traffic_at[update.key] or not self._steps_communicate
