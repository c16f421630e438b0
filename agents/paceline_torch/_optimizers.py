"""Finds training steps among the calls to optimizers, which come wrapped, chained and many."""

from weakref import WeakSet

from torch.optim import Optimizer

_MOST_WRAPPERS = 6


def hooked_optimizers(wrapper: object, depth: int = 0) -> list[Optimizer]:
    """Those whose `step()` runs torch's hooks: itself, or those that it keeps, under any name."""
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


class StepCounter:
    """A training step lasts until one of its optimizers steps again."""

    def __init__(self) -> None:
        self.steps = 0
        self._stepped, self._inside = WeakSet[Optimizer](), False
        self._calls = self._calls_before = 0

    def begins_step(self, optimizer: Optimizer) -> bool:
        """Before each call. One made from inside another, as by a container, never does."""
        nested, self._inside = self._inside, True
        begins = not nested and (optimizer in self._stepped or not self._stepped)
        if begins:
            self.steps += 1
            self._stepped.clear()
            self._calls_before, self._calls = self._calls, 0
        self._stepped.add(optimizer)
        return begins

    def ends_step(self) -> bool:
        """After each call. The last of a step is known by how many the step before had."""
        self._inside = False
        self._calls += 1
        return self._calls == self._calls_before
