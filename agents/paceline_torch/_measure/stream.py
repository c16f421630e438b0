"""Where a GPU's computing stream stands, when the job has stalled.

The host runs ahead of the device, so what it has begun says nothing about a GPU that hangs. Every
call that may wait for other ranks therefore leaves an event before and after it on the stream. The
first event that the device has not reached tells whether it waits for others, or is stuck itself.
"""

import ctypes
from bisect import bisect_left
from collections import deque
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

# More than CUDA's launch queue holds, so the device cannot be behind the oldest.
_MOST_MARKS = 4096
_RELAXED_CAPTURE_MODE = 2


class Activity(Enum):
    """What the device is doing."""

    COMPUTING = auto()
    WAITING = auto()
    """It is inside a call that waits for other ranks."""
    UNKNOWN = auto()
    CAUGHT_UP = auto()
    """It has passed every such call that the host has made."""


class _Mark(NamedTuple):
    event: Any
    until_then: Activity


class ComputeStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks = deque[_Mark]()
        self._spare_events: list[Any] = []
        self._stream = torch.cuda.current_stream(device)

    def follow_current(self) -> None:
        """The stream on which the job ends a step is taken to be the one on which it computes."""
        if not self.is_current:
            self._stream = torch.cuda.current_stream(self._device)
            self._marks.clear()

    def forget_reached(self) -> None:
        """Call it between steps, so that the marks take no more room than the device's lag."""
        while self._marks and self._marks[0].event.query():
            self._spare_events.append(self._marks.popleft().event)

    def is_same_as(self, stream: Any) -> bool:
        return bool(stream.cuda_stream == self._stream.cuda_stream)

    @property
    def is_current(self) -> bool:
        current = torch._C._cuda_getCurrentRawStream(self._stream.device_index)
        return bool(current == self._stream.cuda_stream)

    def mark(self, until_then: Activity) -> None:
        """Do not call it during a capture. Its events are reused and not timed, so it is cheap."""
        if len(self._marks) >= _MOST_MARKS:
            self._spare_events.append(self._marks.popleft().event)
        event = self._spare_events.pop() if self._spare_events else torch.cuda.Event()
        event.record(self._stream)
        self._marks.append(_Mark(event, until_then))

    def activity(self) -> Activity:
        """Call it on a thread of Paceline's own. It never waits for the device."""
        if not _allow_queries_during_captures():
            return Activity.UNKNOWN
        torch.cuda.set_device(self._stream.device)  # or the thread would make a context on GPU 0
        marks = list(self._marks.copy())
        first = bisect_left(marks, True, key=lambda mark: not mark.event.query())
        if first == len(marks):
            return Activity.CAUGHT_UP
        is_forgotten = first == 0 and len(marks) >= _MOST_MARKS - 1
        return Activity.UNKNOWN if is_forgotten else marks[first].until_then


def _allow_queries_during_captures() -> bool:
    """By default, a query from any thread spoils a graph's capture that is under way."""
    exchange = getattr(ctypes.CDLL(None), "cudaThreadExchangeStreamCaptureMode", None)
    return bool(exchange and exchange(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE))) == 0)
