"""Moments in a device's stream of work. Taking or reading one never waits for the device."""

import time
from typing import Self

import torch


class Mark:
    def __init__(self, device: torch.device) -> None:
        self._host_s = time.perf_counter()
        self._event = None
        if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    @property
    def reached(self) -> bool:
        return self._event is None or bool(self._event.query())

    def ms_since(self, earlier: Self) -> float:
        """Only once both are reached."""
        if self._event and earlier._event:
            return max(0.0, float(earlier._event.elapsed_time(self._event)))
        return max(0.0, self._host_s - earlier._host_s) * 1000
