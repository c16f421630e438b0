"""The records and heartbeats that the DDP hook writes for the node's agent."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist

from paceline.wire.channels import STEPS_SUFFIX
from paceline.wire.directive import INSTRUCTIONS
from paceline.wire.records import (
    MAX_BUCKET_SAMPLES,
    MAX_TEXT_LENGTH,
    DirectiveState,
    ReductionMode,
    ReductionRecord,
    StepRecord,
)
from paceline_torch._heartbeat import HeartbeatSender
from paceline_torch._steps import StepTimer
from paceline_torch._timing import TimingEvent
from paceline_torch._writer import TelemetryWriter, next_run_of_steps

_MAX_STEPS_AHEAD = 16


@dataclass
class BucketTrace:
    values: int
    size_bytes: int
    fits_fixed_point: bool
    ready: TimingEvent
    done: TimingEvent | None = None
    redone: bool = False


@dataclass
class StepTrace:
    number: int
    directive: DirectiveState
    mode: ReductionMode
    trial: bool
    buckets: list[BucketTrace] = field(default_factory=list)
    lost: bool = False
    why_lost: str = ""
    latency_ms: float | None = None


class Reporter:
    def __init__(self, device: torch.device, nodes: int, bits: int, has_collnet: bool) -> None:
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        self._writer, self._run = TelemetryWriter(self._rank, STEPS_SUFFIX), next_run_of_steps()
        self._record = partial(ReductionRecord, nodes=nodes, bits=bits, has_collnet=has_collnet)
        self.timer, self._began = StepTimer(HeartbeatSender(), device), TimingEvent(device)
        self._unread = deque[StepTrace](maxlen=_MAX_STEPS_AHEAD)

    def report(self, step: StepTrace) -> None:
        """A step ends with its last bucket. It is written once the device has caught up."""
        self._unread.append(step)
        while self._unread:
            step = self._unread[0]
            done = [bucket.done or bucket.ready for bucket in step.buckets]
            if not all(mark.reached for mark in done):
                return
            self._unread.popleft()
            began = self._began
            self._began = ended = max(done, key=lambda mark: mark.ms_since(began))
            step_ms = max(0.001, _ms(began, ended))
            self._writer.write(partial(self._line, step, began, step_ms))

    def _line(self, step: StepTrace, began: TimingEvent, step_ms: float) -> bytes:
        buckets, size = step.buckets, -(-len(step.buckets) // MAX_BUCKET_SAMPLES)
        # Counted from the end, so that the last sample is ready when the last bucket is.
        runs = [buckets[max(0, end - size) : end] for end in range(len(buckets), 0, -size)][::-1]
        reduction = self._record(
            mode=step.mode,
            trial=step.trial,
            lost=step.lost,
            why_lost=step.why_lost[:MAX_TEXT_LENGTH],
            redone=sum(bucket.redone for bucket in buckets),
            fits_fixed_point=all(bucket.fits_fixed_point for bucket in buckets),
            latency_ms=step.latency_ms,
            buckets=len(buckets),
            values=sum(bucket.values for bucket in buckets),
            bucket_bytes=tuple(sum(bucket.size_bytes for bucket in run) for run in runs),
            ready_ms=tuple(_ms(began, run[-1].ready) for run in runs),
            done_ms=tuple(max(_ms(began, b.done or b.ready) for b in run) for run in runs),
        )
        return StepRecord(
            capabilities=INSTRUCTIONS,
            run=self._run,
            rank=self._rank,
            world_size=self._world_size,
            step=step.number,
            step_ms=step_ms,
            reduction=reduction,
            directive=step.directive,
        ).encode()


def _ms(start: TimingEvent, end: TimingEvent) -> float:
    return round(end.ms_since(start), 3)
