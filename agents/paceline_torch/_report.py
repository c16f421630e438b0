"""The one queue of finished steps. Each is written out once the device has caught up with it."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from paceline.wire.channels import STEPS_SUFFIX
from paceline.wire.directive import CAPABILITIES
from paceline.wire.records import DirectiveState, Position, StepRecord
from paceline.wire.sampling import StepSampler
from paceline_torch._agreement.run import Run
from paceline_torch._heartbeat import HeartbeatSender
from paceline_torch._measure.steps import MeasuredStep, now_us
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._plugins import RecordPart
from paceline_torch._writer import TelemetryWriter

_MOST_STEPS_AHEAD = 256
_LEAST_MS = 0.001


class FinishedStep(NamedTuple):
    number: int
    positions: tuple[Position, ...]
    measured: MeasuredStep
    directive: DirectiveState
    parts: Sequence[RecordPart]

    @property
    def reached(self) -> bool:
        return self.measured.reached and all(part.reached for part in self.parts)


class Reporter:
    """Every step gets a heartbeat, and a step record too if a plug-in has something to say."""

    def __init__(self, run: Run, heartbeats: HeartbeatSender) -> None:
        self._run = run
        self._heartbeats = heartbeats
        self._records = TelemetryWriter(run.rank, STEPS_SUFFIX)
        self._unwritten = deque[FinishedStep]()
        self._ended_us = 0

    def add(self, step: FinishedStep) -> None:
        """The newest step is the one to drop, or a host that stays far ahead would report none."""
        if len(self._unwritten) < _MOST_STEPS_AHEAD:
            self._unwritten.append(step)

    def flush(self, sampler: StepSampler) -> None:
        """Writes the steps that the device has ended, and tells `sampler` their times."""
        while self._unwritten and self._unwritten[0].reached:
            self._write(self._unwritten.popleft(), sampler)

    def _write(self, step: FinishedStep, sampler: StepSampler) -> None:
        measured, step_ms = step.measured, None
        if measured.began:
            step_ms = max(_LEAST_MS, round(measured.ended.ms_since(measured.began), 3))
            sampler.note(step_ms)
            if step.parts:
                self._records.write(partial(self._record, step, measured.began, step_ms))

        by_the_device_us = min(self._ended_us + round(1000 * (step_ms or 0)), now_us())
        self._ended_us = max(measured.queued_us, by_the_device_us)
        self._heartbeats.send_step(
            step.number,
            positions=step.positions,
            step_ms=step_ms,
            ended_us=self._ended_us,
            waits=measured.waits.read(),
            stall_ms=measured.waits.stall_ms(),
            cpu_wait_ms=round(measured.cpu_wait_ms, 3),
        )

    def _record(self, step: FinishedStep, began: TimingEvent, step_ms: float) -> bytes:
        fields: dict[str, Any] = {}
        for part in step.parts:
            fields |= part.fields(began)
        return StepRecord(
            run=self._run.name,
            rank=self._run.rank,
            world_size=self._run.ranks,
            step=step.number,
            step_ms=step_ms,
            directive=step.directive,
            capabilities=CAPABILITIES,
            **fields,
        ).encode()
