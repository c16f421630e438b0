"""Measures each step of a rank: its time, its waits for others, and its wait for a CPU."""

import time
from typing import NamedTuple

import torch

from paceline_torch._measure.cpu_wait import CpuWait
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._measure.waits import StepWaits, Waits


class MeasuredStep(NamedTuple):
    began: TimingEvent | None
    """None for a first step, whose start was not seen, and for one that is left untimed."""
    ended: TimingEvent
    queued_us: int
    """When the host got to its end, on the wall clock. The device gets there later."""
    waits: StepWaits
    cpu_wait_ms: float

    @property
    def reached(self) -> bool:
        return self.ended.reached and self.waits.reached


class StepMeter:
    """Call its methods on the training thread, at the same point of every step."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.waits = Waits(device)
        self._cpu_wait = CpuWait()
        self._began: TimingEvent | None = None

    def end_step(self, number: int) -> MeasuredStep:
        """The next step begins here."""
        step = MeasuredStep(
            began=self._began,
            ended=TimingEvent(self.device),
            queued_us=now_us(),
            waits=self.waits.end_step(number),
            cpu_wait_ms=self._cpu_wait.end_step(),
        )
        self._began = step.ended
        return step

    def restart_step(self) -> None:
        """What has run since the last step's end belongs to no step."""
        self._began = TimingEvent(self.device)
        self.waits.begin_step()
        self._cpu_wait.end_step()

    def leave_step_untimed(self) -> None:
        """The step under way will be reported with no time, and so cannot pass for a slow one."""
        self._began = None


def training_device(weight: torch.Tensor | None) -> torch.device:
    """An optimizer's weights may be offloaded from the device that computes."""
    if (weight is None or weight.is_cpu) and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if weight is None else weight.device


def now_us() -> int:
    return time.time_ns() // 1000
