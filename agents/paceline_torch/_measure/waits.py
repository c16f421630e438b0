"""Adds up how long this rank waits in each process group, step by step.

On CUDA the host does not wait. The stream does, so events are recorded on it around each call, and
read once the device has passed them.
"""

import threading
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from paceline.wire.records import MAX_PROGRESS, MAX_WAITS, Progress, Wait
from paceline.wire.sampling import StepSampler
from paceline_torch._measure.groups import Group, all_groups
from paceline_torch._measure.stream import Activity, ComputeStream
from paceline_torch._measure.timing import TimingEvent, capturing

Key = tuple[Group, str]
"""A group, and a kind of operation in it."""
Span = tuple[TimingEvent, TimingEvent]

ALWAYS_TIMED_CALLS = 256
"""A step that has more is timed only now and then, unless the pace has moved."""
_MOST_TIMED_CALLS = 2**16


class Call(NamedTuple):
    """A call under way that may wait for other ranks."""

    began: TimingEvent | None
    """None in a step that is not timed."""
    stalls_compute: bool
    """False if it holds up only a stream beside the one that computes."""


_UNTIMED = {stalls_compute: Call(None, stalls_compute) for stalls_compute in (False, True)}
"""Made once, since a step may have thousands of calls."""


class WorkSpan(NamedTuple):
    """A piece of the job's work, and the waits within it that held up computing."""

    began: TimingEvent
    ended: TimingEvent
    stalls: list[Span]

    @property
    def ms(self) -> float:
        return self.ended.ms_since(self.began)

    @property
    def computing_ms(self) -> float:
        return max(0.0, self.ms - sum(ended.ms_since(began) for began, ended in self.stalls))


class Whereabouts(NamedTuple):
    """What a stalled rank says of itself. The fields are a heartbeat's."""

    progress: tuple[Progress, ...] = ()
    blocked: bool | None = None
    device_lags: bool = False


@dataclass
class StepWaits:
    spans: defaultdict[Key, list[Span]] = field(default_factory=lambda: defaultdict(list))
    stalls: list[Span] = field(default_factory=list)
    """The spans in which computing stood still. Others overlap it."""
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

    def stall_ms(self) -> float | None:
        if not self.whole:
            return None
        return round(sum(ended.ms_since(began) for began, ended in self.stalls), 3)


class Waits:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = ComputeStream(device) if device.type == "cuda" else None
        self._threads = _training_threads()
        self._calls = 0
        self._is_costly = False
        self._is_inside = False
        self.step = StepWaits(whole=False)
        self.sampler = StepSampler()
        self.timing = True
        """Whether this step's waits are timed."""

    def holds_up_the_step(self) -> bool:
        """Other threads' collectives do not. They may be a checkpoint's, or a data loader's."""
        return threading.get_ident() in self._threads or torch._C._current_graph_task_id() != -1

    def computes_on(self, stream: Any) -> bool:
        return bool(self._stream and self._stream.is_same_as(stream) and self._stream.is_current)

    def enter(self) -> Call | None:
        """Call it before anything that may wait. Unless it returns None, `leave` must follow."""
        stream = self._stream
        if self._is_inside or not self.holds_up_the_step() or (stream and capturing()):
            return None
        stalls_compute = not stream or stream.is_current
        if stream and stalls_compute:
            stream.mark(until_then=Activity.COMPUTING)
        self._is_inside = True
        if self.timing:
            self._calls += 1
            if self._calls < _MOST_TIMED_CALLS:
                return Call(TimingEvent(self._device), stalls_compute)
        return _UNTIMED[stalls_compute]

    def leave(self, call: Call, key: Key | None, activity: Activity = Activity.WAITING) -> None:
        """`key` is None for a wait that is not known to be any one group's."""
        self._is_inside = False
        if self._stream and call.stalls_compute:
            self._stream.mark(until_then=activity)
        if call.began:
            span = call.began, TimingEvent(self._device)
            if key:
                self.step.spans[key].append(span)
            if call.stalls_compute:
                self.step.stalls.append(span)

    def end_step(self, number: int) -> StepWaits:
        step = self.step
        waited_in = {group for group, _ in step.spans}
        step.whole &= all(group.begun == group.seen or group in waited_in for group in all_groups())
        step.whole &= self._calls < _MOST_TIMED_CALLS
        if self.timing:
            self._is_costly = sum(map(len, step.spans.values())) > ALWAYS_TIMED_CALLS
        self.timing = not self._is_costly or self.sampler.wants(number + 1)
        self.begin_step()
        return step

    def begin_step(self) -> None:
        """Forgets the waits since the last step's end."""
        self._threads = _training_threads()
        for group in all_groups():
            group.seen = group.begun
        if self._stream:
            self._stream.follow_current()
            self._stream.forget_reached()
        self.step = StepWaits(whole=self.timing)
        self._calls = 0
        self._is_inside = False

    def whereabouts(self) -> Whereabouts:
        """Call it on a thread of Paceline's own."""
        progress = tuple(each for group in all_groups() for each in group.progress(self._device))
        if len(progress) > MAX_PROGRESS:
            progress = ()
        activity = self._stream.activity() if self._stream else Activity.CAUGHT_UP
        if activity is Activity.CAUGHT_UP:
            return Whereabouts(progress, blocked=self._is_inside)
        blocked = None if activity is Activity.UNKNOWN else activity is Activity.WAITING
        return Whereabouts(progress, blocked, device_lags=True)


def _training_threads() -> set[int | None]:
    return {threading.get_ident(), threading.main_thread().ident}
