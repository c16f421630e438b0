"""Measures each step of a rank, and reports it once the device has caught up."""

import time
from collections import deque
from typing import NamedTuple

import torch

from paceline_torch._heartbeat import HeartbeatSender
from paceline_torch._measure.collectives import watch_collectives
from paceline_torch._measure.cpu_wait import CpuWait
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._measure.waits import StepWaits

_MAX_STEPS_AHEAD = 64


class _Step(NamedTuple):
    began: TimingEvent | None
    ended: TimingEvent
    given_us: int
    """When the host got to its end. The device gets there later."""
    waits: StepWaits
    cpu_wait_ms: float


class StepTimer:
    def __init__(self, sender: HeartbeatSender, device: torch.device) -> None:
        self._sender, self.device = sender, device
        self._waits = sender.waits = watch_collectives(device)
        self._unread = deque[_Step](maxlen=_MAX_STEPS_AHEAD)
        self._last: TimingEvent | None = None
        self._steps, self._ended_us, self._cpu_wait = 0, 0, CpuWait()

    def end_step(self) -> None:
        """On the training thread, at the same point of every step."""
        began, self._last = self._last, TimingEvent(self.device)
        waits, cpu_wait_ms = self._waits.end_step(self._steps), self._cpu_wait.end_step()
        self._unread.append(_Step(began, self._last, _now_us(), waits, cpu_wait_ms))
        self._steps += 1
        while self._unread and self._unread[0].ended.reached and self._unread[0].waits.reached:
            self._report(self._unread.popleft())

    def _report(self, step: _Step) -> None:
        step_ms = round(step.ended.ms_since(step.began), 3) if step.began else None
        by_the_device_us = min(self._ended_us + round(1000 * (step_ms or 0)), _now_us())
        self._ended_us = max(step.given_us, by_the_device_us)
        if step_ms:
            self._waits.sampler.note(step_ms)
        self._sender.step_done(
            step_ms=step_ms,
            ended_us=self._ended_us,
            waits=step.waits.read(),
            cpu_wait_ms=round(step.cpu_wait_ms, 3),
        )


def _now_us() -> int:
    return time.time_ns() // 1000
