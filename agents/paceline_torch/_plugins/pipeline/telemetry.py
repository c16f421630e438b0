"""The records that a pipeline's rank writes for the node's agent."""

from collections import deque
from functools import partial
from statistics import median
from typing import NamedTuple

from paceline.pipeline import Operation
from paceline.wire.channels import STEPS_SUFFIX
from paceline.wire.directive import CAPABILITIES
from paceline.wire.records import (
    MAX_LINK_SAMPLES,
    Delegation,
    DirectiveState,
    LinkEnd,
    StageRecord,
    StepRecord,
)
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._plugins.pipeline.layout import Layout
from paceline_torch._plugins.pipeline.tracing import Trace
from paceline_torch._writer import TelemetryWriter, next_run_of_steps

_MAX_STEPS_AHEAD = 16
# A time of 0 for every W would say that backward passes are whole.
_LEAST_MS = 0.001


class StageTrace(NamedTuple):
    layout: Layout
    trace: Trace
    order: str
    max_activations: int
    delegation: Delegation


class StepTrace(NamedTuple):
    number: int
    began: TimingEvent
    ended: TimingEvent
    stage: StageTrace | None
    directive: DirectiveState
    cannot_replan: str


class Reporter:
    def __init__(self, rank: int, world_size: int) -> None:
        self._writer, self._run = TelemetryWriter(rank, STEPS_SUFFIX), next_run_of_steps()
        self._rank, self._world_size = rank, world_size
        self._unread = deque[StepTrace](maxlen=_MAX_STEPS_AHEAD)

    def report(self, step: StepTrace) -> None:
        """A step is written once the device has caught up with it."""
        self._unread.append(step)
        while self._unread and _is_complete(self._unread[0]):
            self._writer.write(partial(self._line, self._unread.popleft()))

    def _line(self, step: StepTrace) -> bytes:
        return StepRecord(
            capabilities=CAPABILITIES,
            run=self._run,
            rank=self._rank,
            world_size=self._world_size,
            step=step.number,
            step_ms=_ms(step.began, step.ended),
            stage=step.stage and _stage_record(step.stage),
            cannot_replan=step.cannot_replan,
            directive=step.directive,
        ).encode()


def _is_complete(step: StepTrace) -> bool:
    links = step.stage.trace.traffic.values() if step.stage else ()
    last_arrivals = (link.received[-1].arrived.result() for link in links if link.received)
    return step.ended.reached and all(mark.reached for mark in last_arrivals)


def _stage_record(stage: StageTrace) -> StageRecord:
    layout, trace = stage.layout, stage.trace
    spans = {key: [end.ms_since(start) for start, end in own] for key, own in trace.spans.items()}

    def typical_ms(index: int, *operations: Operation | None) -> float:
        """The first and the last of a step may also hold FSDP's or DDP's wait for other ranks."""
        times = (median(spans[index, each]) for each in operations if (index, each) in spans)
        return round(max(_LEAST_MS, sum(times)), 3)

    first, *later = (
        (
            typical_ms(index, Operation.FORWARD, None),
            typical_ms(index, Operation.BACKWARD),
            typical_ms(index, Operation.WEIGHT) if layout.split else 0.0,
        )
        for index in layout.stages
    )
    ends = {
        link == layout.index: _link_end(trace, layout.ranks[peer])
        for link, peer in layout.neighbours.items()
    }
    busy_ms = sum(map(sum, spans.values()))
    return StageRecord(
        replica=layout.ranks[0],
        index=layout.index,
        stages=layout.shape.ranks,
        microbatches=layout.shape.microbatches,
        max_activations=stage.max_activations,
        peak_activations=trace.peak_activations,
        order=stage.order,
        own_order=layout.own_order[layout.index],
        forward_ms=first[0],
        backward_ms=first[1],
        weight_ms=first[2],
        later_stages_ms=tuple(later),
        wait_ms=round(max(0.0, trace.last_ended.ms_since(trace.ready) - busy_ms), 3),
        synchronized=trace.synchronized,
        upstream=ends.get(False),
        downstream=ends.get(True),
        delegation=stage.delegation,
    )


def _link_end(trace: Trace, peer: int) -> LinkEnd | None:
    def times(marks: list[TimingEvent]) -> tuple[float, ...]:
        # A delegate may have a transfer before the step begins.
        return tuple(_ms(trace.ready, m) or -_ms(m, trace.ready) for m in marks[:MAX_LINK_SAMPLES])

    traffic = trace.traffic[peer]
    if not traffic.sent or len(traffic.sent) != len(traffic.received):
        return None  # a frozen stage is sent no gradients, and one direction cannot be timed alone
    return LinkEnd(
        sent_ms=times(traffic.sent),
        arrived_ms=times([receive.arrived.result() for receive in traffic.received]),
        posted_ms=times([receive.posted for receive in traffic.received]),
    )


def _ms(start: TimingEvent, end: TimingEvent) -> float:
    return round(end.ms_since(start), 3)
