"""One training step as all ranks saw it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from statistics import median

from paceline.pipeline import Order, Problem, validate
from paceline.wire.records import DirectiveState, StageRecord, StepRecord


@dataclass(frozen=True, kw_only=True)
class PipelineStep:
    measured: Problem
    order: Order
    """The plan that ran."""
    own_order: Order
    """The plan that the job runs when left alone."""
    ranks: tuple[int, ...]
    """Each stage's global rank."""
    wait_ms: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Step:
    number: int
    duration_ms: float
    directive: DirectiveState
    pipeline: PipelineStep | None
    cannot_replan: str
    """Why there is no pipeline."""

    @property
    def directed_order(self) -> Order | None:
        """The plan that ran, unless it was the job's own."""
        pipeline = self.pipeline
        return pipeline.order if pipeline and pipeline.order != pipeline.own_order else None


def join(records: Sequence[StepRecord]) -> Step:
    """Join every rank's record of one step. Raises ValueError if they contradict each other."""
    first = records[0]
    if any(record.directive != first.directive for record in records):
        raise ValueError("the ranks disagree on the directive in force")
    stages = [(record.rank, record.stage) for record in records if record.stage]
    return Step(
        number=first.step,
        duration_ms=median(record.step_ms for record in records),
        directive=first.directive,
        pipeline=_join_stages(stages) if len(stages) == len(records) else None,
        cannot_replan=next((r.cannot_replan for r in records if r.cannot_replan), ""),
    )


def link_delay_ms(upstream: StageRecord, downstream: StageRecord) -> float:
    """A link's one-way transfer time, from durations that each need only one host's clock.

    An activation's round trip, less the time that the next stage kept it, is two crossings.
    That overstates the link when the receiver was not yet ready; but then the receiver's own
    wait is short, and is the better bound. The lower quartile leaves out scheduling hiccups.
    """
    samples = sorted(
        min((round_trip - turnaround) / 2, receive)
        for round_trip, turnaround, receive in zip(
            upstream.round_trip_ms, downstream.turnaround_ms, downstream.receive_ms, strict=True
        )
    )
    if not samples:
        raise ValueError(f"the link after stage {upstream.index} has no samples")
    return max(0.0, samples[len(samples) // 4])


def _join_stages(by_rank: list[tuple[int, StageRecord]]) -> PipelineStep:
    ranks, stages = zip(*sorted(by_rank, key=lambda pair: pair[1].index), strict=True)
    microbatches = stages[0].microbatches
    for index, stage in enumerate(stages):
        if (stage.index, stage.stages, stage.microbatches) != (index, len(stages), microbatches):
            raise ValueError("the ranks do not form one pipeline")

    caps = tuple(stage.max_activations for stage in stages)
    own_order = tuple(stage.own_order for stage in stages)
    _validate_once(microbatches, caps, own_order)
    return PipelineStep(
        measured=Problem(
            microbatches=microbatches,
            forward_ms=tuple(stage.forward_ms for stage in stages),
            backward_ms=tuple(stage.backward_ms for stage in stages),
            weight_ms=tuple(stage.weight_ms for stage in stages),
            link_delay_ms=tuple(link_delay_ms(*link) for link in pairwise(stages)),
            max_activations=caps,
        ),
        order=tuple(stage.order for stage in stages),
        own_order=own_order,
        ranks=ranks,
        wait_ms=tuple(stage.wait_ms for stage in stages),
    )


@lru_cache(maxsize=1024)
def _validate_once(microbatches: int, caps: tuple[int, ...], order: Order) -> None:
    validate(Problem.even(microbatches, caps), order)
