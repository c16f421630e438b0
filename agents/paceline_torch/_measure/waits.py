"""Adds up how long this rank waits in each process group, step by step.

On CUDA the host does not wait. The stream does, so events are recorded on it around each call, and
read once the device has passed them.
"""

import threading
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from paceline.wire.records import MAX_PROGRESS, MAX_WAITS, Progress, Wait
from paceline.wire.sampling import StepSampler
from paceline_torch._measure.groups import Group, all_groups
from paceline_torch._measure.timing import TimingEvent

Key = tuple[Group, str]
"""With the kind of operation."""
Span = tuple[TimingEvent, TimingEvent]

ALWAYS_TIMED_CALLS = 256
"""A step that has more is timed only now and then, unless the pace has moved."""
_MOST_TIMED_CALLS = 2**16


@dataclass
class StepWaits:
    spans: defaultdict[Key, list[Span]] = field(default_factory=lambda: defaultdict(list))
    whole: bool = True
    """False if the rank may have waited where it was not timed, and so would look busy."""

    @property
    def reached(self) -> bool:
        return all(ended.reached for spans in self.spans.values() for _, ended in spans)

    def read(self) -> tuple[Wait, ...] | None:
        if not self.whole or len(self.spans) > MAX_WAITS:
            return None
        waits = []
        for (group, operation), spans in self.spans.items():
            times = [ended.ms_since(began) for began, ended in spans]
            place = group.name, operation, group.position, group.ranks
            waits.append(Wait(*place, round(sum(times), 3), round(max(times), 3)))
        return tuple(waits)


class Waits:
    def __init__(self, device: torch.device) -> None:
        self._device, self._threads = device, {threading.get_ident()}
        self._step = StepWaits(whole=False)
        self._calls, self._costly = 0, False
        self.sampler, self.timing = StepSampler(), True
        self.inside = 0
        """How many calls the step is in now."""

    def holds_up_the_step(self) -> bool:
        """Other threads' collectives do not. They may be a checkpoint's, or a data loader's."""
        return threading.get_ident() in self._threads or torch._C._current_graph_task_id() != -1

    def begin(self) -> TimingEvent | None:
        """Before a call that may wait."""
        self._calls += 1
        self.inside += 1
        timed = self.timing and self._calls < _MOST_TIMED_CALLS
        return TimingEvent(self._device) if timed else None

    def end(self, began: TimingEvent | None, key: Key) -> None:
        self.inside -= 1
        if began:
            self._step.spans[key].append((began, TimingEvent(self._device)))

    def timed_so_far(self) -> dict[Key, int]:
        return {key: len(spans) for key, spans in self._step.spans.items()}

    def timed_since(self, known: dict[Key, int]) -> list[Span]:
        return [span for key, own in self._step.spans.items() for span in own[known.get(key, 0) :]]

    def end_step(self, number: int) -> StepWaits:
        step, waited_in = self._step, {group for group, _ in self._step.spans}
        self._threads = {threading.get_ident(), threading.main_thread().ident or 0}
        for group in all_groups():
            step.whole &= group.begun == group.seen or group in waited_in
            group.seen = group.begun
        step.whole &= self._calls < _MOST_TIMED_CALLS
        self._costly = self._calls > ALWAYS_TIMED_CALLS if self.timing else self._costly
        self.timing = not self._costly or self.sampler.wants(number + 1)
        self._step, self._calls, self.inside = StepWaits(whole=self.timing), 0, 0
        return step

    @property
    def blocked(self) -> bool | None:
        return self.inside > 0 if self.timing and self._device.type == "cpu" else None

    def progress(self) -> tuple[Progress, ...]:
        found = tuple(each for group in all_groups() for each in group.progress(self._device))
        return found if len(found) <= MAX_PROGRESS else ()
