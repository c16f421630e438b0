"""Writes this rank's records for the node's agent. A failure here costs telemetry, nothing else."""

import itertools
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from paceline.pipeline import Operation, Order, Problem
from paceline.wire.channels import TELEMETRY_DIR_ENV, TELEMETRY_SUFFIX
from paceline.wire.records import MAX_LINK_SAMPLES, DirectiveState, StageRecord, StepRecord
from paceline_torch._executor import Trace

log = logging.getLogger("paceline")
_runs = itertools.count()


class Reporter:
    def __init__(self, rank: int, world_size: int, cannot_replan: str) -> None:
        folder = os.environ.get(TELEMETRY_DIR_ENV)
        self._path = Path(folder, f"rank-{rank}{TELEMETRY_SUFFIX}") if folder else None
        self._run = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}.{next(_runs)}"
        self._rank, self._world_size, self._cannot_replan = rank, world_size, cannot_replan
        self._mid_line = False
        self._warned = False

    def report(
        self, step: int, seconds: float, stage: StageRecord | None, directive: DirectiveState
    ) -> None:
        if self._path is None:
            return
        try:
            record = StepRecord(
                run=self._run,
                rank=self._rank,
                world_size=self._world_size,
                step=step,
                step_ms=_ms(seconds),
                stage=stage,
                cannot_replan=self._cannot_replan,
                directive=directive,
            )
            self._append(self._path, record.encode())
        except (OSError, ValueError) as error:
            if not self._warned:
                log.warning("Dropping telemetry while it cannot be written: %s", error)
            self._warned = True

    def _append(self, path: Path, line: bytes) -> None:
        if self._mid_line:  # a full volume cut the last record short
            line = b"\n" + line
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK)
        try:
            os.fchmod(descriptor, 0o666)  # the agent, another user, frees what it has read
            self._mid_line = os.write(descriptor, line) < len(line)
        finally:
            os.close(descriptor)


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
