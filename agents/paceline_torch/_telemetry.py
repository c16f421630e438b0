"""The records that AdaptiveSchedule writes for the node's agent."""

import itertools
from collections.abc import Iterable

from paceline.pipeline import Operation, Order, Problem
from paceline.wire.channels import STEPS_SUFFIX
from paceline.wire.records import MAX_LINK_SAMPLES, DirectiveState, StageRecord, StepRecord
from paceline_torch._executor import Trace
from paceline_torch._outlet import Outlet, run_names

_next_run = run_names()


class Reporter:
    def __init__(self, rank: int, world_size: int, cannot_replan: str) -> None:
        self._outlet, self._run = Outlet(rank, STEPS_SUFFIX), _next_run()
        self._rank, self._world_size, self._cannot_replan = rank, world_size, cannot_replan

    def report(
        self, step: int, seconds: float, stage: StageRecord | None, directive: DirectiveState
    ) -> None:
        self._outlet.write(
            lambda: StepRecord(
                run=self._run,
                rank=self._rank,
                world_size=self._world_size,
                step=step,
                step_ms=_ms(seconds),
                stage=stage,
                cannot_replan=self._cannot_replan,
                directive=directive,
            ).encode()
        )


def stage_record(
    trace: Trace, index: int, shape: Problem, order: Order, own_order: Order
) -> StageRecord:
    count = shape.microbatches
    stride = -(-count // MAX_LINK_SAMPLES)

    def sampled(starts: Iterable[float], ends: list[float]) -> tuple[float, ...]:
        # The first activation may have arrived before its step began, unseen.
        return tuple(_ms(end - start) for start, end in zip(starts, ends, strict=False))[1::stride]

    return StageRecord(
        index=index,
        stages=shape.stages,
        microbatches=count,
        max_activations=shape.max_activations[index],
        peak_activations=trace.peak_activations,
        order=order[index],
        own_order=own_order[index],
        forward_ms=_ms(trace.busy[Operation.FORWARD] / count),
        backward_ms=_ms(trace.busy[Operation.BACKWARD] / count),
        weight_ms=_ms(trace.busy[Operation.WEIGHT] / count),
        wait_ms=_ms(trace.waited),
        round_trip_ms=sampled(trace.activation_sent, trace.gradient_arrived),
        turnaround_ms=sampled(trace.activation_arrived, trace.gradient_sent),
        receive_ms=sampled(itertools.repeat(trace.ready_at), trace.activation_arrived),
    )


def _ms(seconds: float) -> float:
    return round(max(0.0, seconds) * 1000, 3)
