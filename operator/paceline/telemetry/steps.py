"""One training step as all ranks saw it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from statistics import median

from paceline.pipeline import Gaps, Order, Problem, validate
from paceline.telemetry.links import link_timing
from paceline.wire.records import (
    Delegation,
    DirectiveState,
    ReductionMode,
    ReductionRecord,
    StageRecord,
    StepRecord,
)


@dataclass(frozen=True, kw_only=True)
class Replica:
    """One pipeline. Under data parallelism a job has several."""

    ranks: tuple[int, ...]
    """Each stage's global rank."""
    measured: Problem
    wait_ms: tuple[float, ...]
    delegation: tuple[Delegation, ...]


@dataclass(frozen=True, kw_only=True)
class PipelineStep:
    replicas: tuple[Replica, ...]
    order: Order
    """The plan that ran."""
    own_order: Order
    """The plan that the job runs when left alone."""

    @cached_property
    def measured(self) -> Problem:
        """Each operation and link at its slowest. The one plan must suit every replica."""
        return combined([replica.measured for replica in self.replicas], max)

    @property
    def delegation(self) -> dict[int, Delegation]:
        """Each link's, by the rank of its earlier stage."""
        links = (zip(each.ranks, each.delegation, strict=False) for each in self.replicas)
        return {rank: state for replica in links for rank, state in replica}

    def delegates(self, ranks: Sequence[int]) -> bool:
        """Whether the ranks have done what they can to delegate these links, and no others."""
        return all(
            state == "FailedOver" or (state != "Off") == (rank in ranks)
            for rank, state in self.delegation.items()
        )


@dataclass(frozen=True, kw_only=True)
class Step:
    number: int
    ranks: int
    duration_ms: float
    directive: DirectiveState
    pipeline: PipelineStep | None
    cannot_replan: str
    """Why there is no pipeline."""
    reduction: ReductionRecord | None
    """As the rank that waited least saw it. The others also waited for that one."""

    @property
    def reduction_mode(self) -> ReductionMode:
        return self.reduction.mode if self.reduction else "ring"

    @property
    def directed_order(self) -> Order | None:
        """The plan that ran, unless it was the job's own."""
        pipeline = self.pipeline
        return pipeline.order if pipeline and pipeline.order != pipeline.own_order else None

    def follows(
        self, order: Order | None, delegated_links: Sequence[int], reduction: ReductionMode = "ring"
    ) -> bool:
        return (self.directed_order, self.reduction_mode) == (order, reduction) and (
            self.pipeline is None or self.pipeline.delegates(delegated_links)
        )


def join(records: Sequence[StepRecord]) -> Step:
    """Join every rank's record of one step. Raises ValueError if they contradict each other."""
    first = records[0]
    if any(record.directive != first.directive for record in records):
        raise ValueError("the ranks disagree on the directive in force")
    stages = {record.rank: record.stage for record in records if record.stage}
    return Step(
        number=first.step,
        ranks=len(records),
        duration_ms=median(record.step_ms for record in records),
        directive=first.directive,
        pipeline=_join_replicas(stages) if len(stages) == len(records) else None,
        cannot_replan=next((r.cannot_replan for r in records if r.cannot_replan), ""),
        reduction=_join_reductions([r.reduction for r in records]),
    )


def combined(problems: Sequence[Problem], pick: Callable[[Iterable[float]], float]) -> Problem:
    """One problem from several of one shape, with each time picked from theirs."""

    def picked(rows: Iterable[Sequence[float]]) -> tuple[float, ...]:
        return tuple(round(pick(column), 3) for column in zip(*rows, strict=True))

    gaps_by_link = zip(*(problem.link_gap_ms for problem in problems), strict=True)
    return replace(
        problems[0],
        forward_ms=picked(problem.forward_ms for problem in problems),
        backward_ms=picked(problem.backward_ms for problem in problems),
        weight_ms=picked(problem.weight_ms for problem in problems),
        link_delay_ms=picked(problem.link_delay_ms for problem in problems),
        link_gap_ms=tuple(Gaps(*picked(gaps)) for gaps in gaps_by_link),
    )


def _join_reductions(each: Sequence[ReductionRecord | None]) -> ReductionRecord | None:
    if len({record and (record.mode, record.trial, record.lost) for record in each}) > 1:
        raise ValueError("the ranks disagree on how their gradients were summed")
    if not (records := list(filter(None, each))):
        return None
    return replace(
        min(records, key=lambda record: record.exposed_ms),
        latency_ms=min(filter(None, (record.latency_ms for record in records)), default=None),
        why_lost=next(filter(None, (record.why_lost for record in records)), ""),
    )


def _join_replicas(by_rank: dict[int, StageRecord]) -> PipelineStep:
    members = defaultdict(list)
    for rank, stage in sorted(by_rank.items(), key=lambda pair: (pair[1].replica, pair[1].index)):
        members[stage.replica].append(rank)
    pipelines = {tuple(ranks): [by_rank[rank] for rank in ranks] for ranks in members.values()}
    replicas = tuple(_join_stages(ranks, stages) for ranks, stages in pipelines.items())

    plans = {
        tuple((s.microbatches, s.max_activations, s.order, s.own_order) for s in stages)
        for stages in pipelines.values()
    }
    if len(plans) > 1:
        raise ValueError("the replicas do not run one plan")
    (microbatches, *_), caps, order, own_order = zip(*plans.pop(), strict=True)
    for each in own_order, order:
        _validate_once(microbatches, caps, each)
    return PipelineStep(replicas=replicas, order=order, own_order=own_order)


def _join_stages(ranks: tuple[int, ...], stages: list[StageRecord]) -> Replica:
    microbatches = stages[0].microbatches
    for index, stage in enumerate(stages):
        if (stage.index, stage.stages, stage.microbatches) != (index, len(stages), microbatches):
            raise ValueError("the ranks do not form one pipeline")

    links = [link_timing(*ends) for ends in pairwise(stages)]
    return Replica(
        ranks=ranks,
        measured=Problem(
            microbatches=microbatches,
            forward_ms=tuple(stage.forward_ms for stage in stages),
            backward_ms=tuple(stage.backward_ms for stage in stages),
            weight_ms=tuple(stage.weight_ms for stage in stages),
            link_delay_ms=tuple(link.delay_ms for link in links),
            link_gap_ms=tuple(link.gap_ms for link in links),
            max_activations=tuple(stage.max_activations for stage in stages),
        ),
        wait_ms=tuple(stage.wait_ms for stage in stages),
        delegation=tuple(stage.delegation for stage in stages[:-1]),
    )


@lru_cache(maxsize=1024)
def _validate_once(microbatches: int, caps: tuple[int, ...], order: Order) -> None:
    validate(Problem.even(microbatches, caps), order)
