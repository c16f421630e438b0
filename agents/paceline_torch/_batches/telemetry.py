"""Times each piece of a step apart from its waits, and writes the records for the node's agent."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.distributed as dist

from paceline.wire.channels import STEPS_SUFFIX
from paceline.wire.directive import INSTRUCTIONS
from paceline.wire.records import MAX_PIECE_SIZES, BatchRecord, DirectiveState, StepRecord
from paceline_torch._heartbeat import HeartbeatSender
from paceline_torch._timing import TimingEvent
from paceline_torch._waits import Span
from paceline_torch._writer import TelemetryWriter, next_run_of_steps

_MAX_STEPS_AHEAD = 16


@dataclass
class StepTrace:
    number: int
    began: TimingEvent
    directive: DirectiveState
    batch: BatchRecord
    pieces: list[tuple[int, Span, list[Span]]] = field(default_factory=list)
    """Each one's size, its own span, and those of its waits."""
    ended: TimingEvent | None = None


class Reporter:
    def __init__(self, device: torch.device) -> None:
        self._device, self._rank, self._ranks = device, dist.get_rank(), dist.get_world_size()
        self._writer, self._run = TelemetryWriter(self._rank, STEPS_SUFFIX), next_run_of_steps()
        self._unread = deque[StepTrace](maxlen=_MAX_STEPS_AHEAD)
        self._steps, self._last_ended = 0, TimingEvent(device)

    def begin(self, directive: DirectiveState, batch: BatchRecord) -> StepTrace:
        self._steps += 1
        return StepTrace(self._steps - 1, self._last_ended, directive, batch)

    @contextmanager
    def timing(self, step: StepTrace, size: int) -> Iterator[None]:
        waits = HeartbeatSender.current and HeartbeatSender.current.waits
        if waits and step.batch.slow_ranks:
            waits.sampler.stay_alert()  # the slow rank is judged by every step
        if not (waits and waits.timing):
            yield
            return
        began, known = TimingEvent(self._device), waits.timed_so_far()
        yield
        step.pieces.append((size, (began, TimingEvent(self._device)), waits.timed_since(known)))

    def end(self, step: StepTrace) -> None:
        """A step is written once the device has caught up with it."""
        step.ended = self._last_ended = TimingEvent(self._device)
        self._unread.append(step)
        while self._unread and _is_complete(self._unread[0]):
            self._writer.write(partial(self._line, self._unread.popleft()))

    def _line(self, step: StepTrace) -> bytes:
        assert step.ended, "it is complete"
        times = defaultdict(list)
        for size, span, waits in step.pieces:
            times[size].append(max(0.0, _ms(span) - sum(map(_ms, waits))))
        pieces = tuple((size, len(own), round(sum(own), 3)) for size, own in sorted(times.items()))
        return StepRecord(
            capabilities=INSTRUCTIONS,
            run=self._run,
            rank=self._rank,
            world_size=self._ranks,
            step=step.number,
            step_ms=max(0.001, round(step.ended.ms_since(step.began), 3)),
            batch=replace(step.batch, pieces=pieces[-MAX_PIECE_SIZES:]),
            directive=step.directive,
        ).encode()


def _is_complete(step: StepTrace) -> bool:
    waits = (ended for _, _, spans in step.pieces for _, ended in spans)
    return bool(step.ended and step.ended.reached) and all(ended.reached for ended in waits)


def _ms(span: Span) -> float:
    return span[1].ms_since(span[0])
