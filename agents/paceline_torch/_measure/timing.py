"""Moments in a device's streams of work. Taking or reading one never waits for the device."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def capturing() -> bool:
    """While a CUDA graph is captured, nothing runs, and reading an event would spoil it."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class TimingEvent:
    def __init__(self, device: torch.device) -> None:
        self._host_s, self._device = time.perf_counter(), device
        self._event = None
        if device.type == "cuda" and not capturing():
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    @property
    def reached(self) -> bool:
        return self._event is None or bool(self._event.query())

    def ms_since(self, earlier: "TimingEvent") -> float:
        """Only once both are reached."""
        if self._event and earlier._event:
            return max(0.0, float(earlier._event.elapsed_time(self._event)))
        return max(0.0, self._host_s - earlier._host_s) * 1000

    def precede(self) -> None:
        """Hold back the current stream's later work until this mark is reached."""
        if self._event:
            torch.cuda.current_stream(self._device).wait_event(self._event)


class SideStream:
    """A stream beside the one that computes. On the CPU, work simply runs as it is given."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def after(self, mark: TimingEvent) -> Iterator[None]:
        """Work given in here goes to this stream, and starts once the mark is reached."""
        with self.entered():
            mark.precede()
            yield

    def mark(self) -> TimingEvent:
        with self.entered():
            return TimingEvent(self._device)

    @property
    def is_idle(self) -> bool:
        return self._stream is None or bool(self._stream.query())

    def drain(self) -> None:
        """Make the calling thread wait for this stream's work."""
        if self._stream:
            self._stream.synchronize()

    @contextmanager
    def entered(self) -> Iterator[None]:
        if self._stream is None:
            yield
        else:
            # A new thread starts on device 0, and would leave a context there.
            torch.cuda.set_device(self._stream.device)
            with torch.cuda.stream(self._stream):
                yield
