"""The records that AdaptiveSchedule writes for the node's agent."""

from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import repeat
from typing import NamedTuple

from paceline.pipeline import Operation
from paceline.wire.channels import STEPS_SUFFIX
from paceline.wire.records import (
    MAX_LINK_SAMPLES,
    Delegation,
    DirectiveState,
    LinkEnd,
    StageRecord,
    StepRecord,
)
from paceline_torch._executor import Trace, Traffic
from paceline_torch._layout import Layout
from paceline_torch._marks import Mark
from paceline_torch._outlet import Outlet, next_run_of_steps

_MAX_STEPS_AHEAD = 16


class StageTrace(NamedTuple):
    layout: Layout
    trace: Trace
    order: str
    own_order: str
    delegation: Delegation


class StepTrace(NamedTuple):
    number: int
    began: Mark
    ended: Mark
    stage: StageTrace | None
    directive: DirectiveState


class Reporter:
    def __init__(self, rank: int, world_size: int, cannot_replan: str) -> None:
        self._outlet, self._run = Outlet(rank, STEPS_SUFFIX), next_run_of_steps()
        self._rank, self._world_size, self._cannot_replan = rank, world_size, cannot_replan
        self._unread = deque[StepTrace](maxlen=_MAX_STEPS_AHEAD)

    def report(self, step: StepTrace) -> None:
        """A step is written once the device has caught up with it."""
        self._unread.append(step)
        while self._unread and self._unread[0].ended.reached:
            self._outlet.write(partial(self._line, self._unread.popleft()))

    def _line(self, step: StepTrace) -> bytes:
        return StepRecord(
            run=self._run,
            rank=self._rank,
            world_size=self._world_size,
            step=step.number,
            step_ms=_ms(step.began, step.ended),
            stage=step.stage and _stage_record(step.stage),
            cannot_replan=self._cannot_replan,
            directive=step.directive,
        ).encode()


def _stage_record(stage: StageTrace) -> StageRecord:
    layout, trace = stage.layout, stage.trace
    count = layout.shape.microbatches
    stride = -(-count // MAX_LINK_SAMPLES)
    busy = dict.fromkeys(Operation, 0.0)
    for operation, began, ended in trace.operations:
        busy[operation] += ended.ms_since(began)
    *_, last_ended = trace.operations[-1]

    def sampled(starts: Iterable[Mark], ends: list[Mark]) -> tuple[float, ...]:
        # The first activation may have arrived before its step began, unseen.
        return tuple(_ms(*span) for span in list(zip(starts, ends, strict=False))[1::stride])

    up, down = trace.upstream or Traffic(), trace.downstream or Traffic()
    return StageRecord(
        replica=layout.replica,
        index=layout.stage,
        stages=layout.shape.stages,
        microbatches=count,
        max_activations=layout.shape.max_activations[layout.stage],
        peak_activations=trace.peak_activations,
        order=stage.order,
        own_order=stage.own_order,
        forward_ms=round(busy[Operation.FORWARD] / count, 3),
        backward_ms=round(busy[Operation.BACKWARD] / count, 3),
        weight_ms=round(busy[Operation.WEIGHT] / count, 3),
        wait_ms=round(max(0.0, last_ended.ms_since(trace.ready) - sum(busy.values())), 3),
        round_trip_ms=sampled(down.sent, down.arrived),
        turnaround_ms=sampled(up.arrived, up.sent),
        receive_ms=sampled(repeat(trace.ready), up.arrived),
        upstream=_link_end(up, trace.ready),
        downstream=_link_end(down, trace.ready),
        delegation=stage.delegation,
    )


def _link_end(traffic: Traffic, ready: Mark) -> LinkEnd | None:
    def times(marks: list[Mark]) -> tuple[float, ...]:
        # A delegate may have a transfer before the step begins.
        return tuple(_ms(ready, mark) or -_ms(mark, ready) for mark in marks[:MAX_LINK_SAMPLES])

    if not traffic.sent:
        return None
    return LinkEnd(sent_ms=times(traffic.sent), arrived_ms=times(traffic.arrived))


def _ms(start: Mark, end: Mark) -> float:
    return round(end.ms_since(start), 3)
