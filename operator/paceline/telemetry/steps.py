"""One training step as all ranks saw it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from statistics import median

from paceline.pipeline import Gaps, Order, Problem, count_links, placement_of, validate
from paceline.telemetry.batches import BatchStep, join_batches
from paceline.telemetry.collectives import CollectivesStep, join_collectives
from paceline.telemetry.links import link_timing
from paceline.wire.records import (
    FIRST_CAPABILITIES,
    MAX_STAGES,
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
    """The global ranks, in the pipeline's order."""
    measured: Problem
    wait_ms: tuple[float, ...]
    delegation: tuple[Delegation, ...]
    synchronized: tuple[int, ...] = ()
    """The places of the ranks whose operations may wait for other replicas."""
    stall_ms: tuple[float, ...] = ()
    """For each rank, how much of a microbatch's operations is such waiting. () if not timed."""
    late_receives: bool = False
    """Receives were posted where the job's own order has them. Any plan posts them early."""


@dataclass(frozen=True, kw_only=True)
class PipelineStep:
    replicas: tuple[Replica, ...]
    order: Order
    """The plan that ran."""
    own_order: Order
    """The plan that the job runs when left alone."""

    def __hash__(self) -> int:
        return hash(self.measured)  # hashing every replica would cost more than a cache saves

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
    """Why its pipeline, if it has one, can take no other order."""
    reduction: ReductionRecord | None
    """As the rank that waited least saw it. The others also waited for that one."""
    capabilities: tuple[str, ...] = FIRST_CAPABILITIES
    """The directive's instructions that every rank understands."""
    batch: BatchStep | None = None
    collectives: CollectivesStep | None = None

    @property
    def was_aided(self) -> bool:
        """Whether a remedy has ever been in force. A probe is none."""
        return self.collectives.was_aided if self.collectives else bool(self.directive.generation)

    @property
    def is_reducible(self) -> bool:
        """The first release's ranks time their buckets in every step, and say no more."""
        return bool(self.reduction or (self.collectives and self.collectives.is_reducible))

    @property
    def reduction_mode(self) -> ReductionMode:
        return self.reduction.mode if self.reduction else "ring"

    @property
    def directed_order(self) -> Order | None:
        """The plan that ran, unless it was the job's own."""
        pipeline = self.pipeline
        return pipeline.order if pipeline and pipeline.order != pipeline.own_order else None

    @property
    def instructions(self) -> dict[str, str]:
        """The Remediation behind each instruction in force."""
        return {each.instruction: each.remediation for each in self.directive.instructions or ()}

    def runs_since(self, remediation: str) -> int | None:
        """The step at which the ranks took up this Remediation's plan. None if they run none."""
        listed = self.directive.instructions or ()
        return next((each.since_step for each in listed if each.remediation == remediation), None)

    def runs(self, remediation: str) -> bool:
        return self.runs_since(remediation) is not None

    def runs_wholly(self, remediation: str) -> bool:
        """False for the step of the switch too, which overlaps the last one under the old plan."""
        since = self.runs_since(remediation)
        return since is not None and self.number > since

    def follows(self, order: Order | None, delegated_links: Sequence[int]) -> bool:
        """Whether the operations and transfers that ran are those of this plan."""
        delegates = self.pipeline is None or self.pipeline.delegates(delegated_links)
        return self.directed_order == order and delegates


def join(
    records: Sequence[StepRecord],
    node_of: Mapping[int, str] | None = None,
    before: Step | None = None,
) -> Step:
    """Join every rank's record of one step. Raises ValueError if they contradict each other.

    Args:
        node_of: The machine of each rank.
        before: An earlier step of the same run.
    """
    first = records[0]
    if len({(record.directive.generation, record.directive.since_step) for record in records}) > 1:
        raise ValueError("the ranks disagree on the directive in force")
    # A switch comes at one step, but each rank hears of a refusal in its own time.
    directive = next((r.directive for r in records if r.directive.refusal), first.directive)
    stages = {record.rank: record.stage for record in records if record.stage}
    batches = [r.batch for r in sorted(records, key=lambda r: r.rank) if r.batch]
    collectives = join_collectives(
        {record.rank: record.collectives for record in records},
        node_of or {},
        before.collectives if before else None,
    )
    is_pipeline = bool(stages) or any(record.cannot_replan for record in records)
    return Step(
        number=first.step,
        ranks=len(records),
        duration_ms=median(record.step_ms for record in records),
        directive=directive,
        pipeline=_join_replicas(stages) if len(stages) == len(records) else None,
        cannot_replan=next((r.cannot_replan for r in records if r.cannot_replan), ""),
        reduction=_join_reductions([r.reduction for r in records]),
        batch=join_batches(batches) if len(batches) == len(records) and not is_pipeline else None,
        collectives=collectives,
        capabilities=tuple(
            sorted(frozenset.intersection(*map(frozenset, {r.capabilities for r in records})))
        ),
    )


def combined(problems: Sequence[Problem], pick: Callable[[Iterable[float]], float]) -> Problem:
    """One problem from several of one shape: each time picked from theirs, and the least caps."""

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
        max_activations=tuple(map(min, zip(*(p.max_activations for p in problems), strict=True))),
    )


def _join_reductions(each: Sequence[ReductionRecord | None]) -> ReductionRecord | None:
    """Outside DDP, ranks time different groups, and some may have none."""
    if not (records := list(filter(None, each))):
        return None
    ways = {record and (record.mode, record.trial, record.lost) for record in each}
    if len(ways) > 1 and any(record.is_ddp for record in records):
        raise ValueError("the ranks disagree on how their gradients were summed")
    most_bytes = max(sum(record.bucket_bytes) for record in records)
    heaviest = [record for record in records if sum(record.bucket_bytes) == most_bytes]
    return replace(
        min(heaviest, key=lambda record: record.exposed_ms),
        trial=any(record.trial for record in records),
        lost=any(record.lost for record in records),
        has_collnet=all(record.has_collnet for record in records),
        latency_ms=min(filter(None, (record.latency_ms for record in records)), default=None),
        why_lost=next(filter(None, (record.why_lost for record in records)), ""),
    )


def _join_replicas(by_rank: dict[int, StageRecord]) -> PipelineStep:
    members = defaultdict(list)
    for rank, stage in sorted(by_rank.items(), key=lambda pair: (pair[1].replica, pair[1].index)):
        members[stage.replica].append(rank)
    pipelines = {tuple(ranks): [by_rank[rank] for rank in ranks] for ranks in members.values()}
    plans = {
        tuple((s.microbatches, s.order, s.own_order) for s in stages)
        for stages in pipelines.values()
    }
    if len(plans) > 1:
        raise ValueError("the replicas do not run one plan")
    (microbatches, *_), order, own_order = zip(*plans.pop(), strict=True)

    placement = placement_of(own_order)
    if len(placement) > MAX_STAGES:
        raise ValueError(f"a pipeline has at most {MAX_STAGES} stages")
    replicas = tuple(_join_stages(ranks, stages, placement) for ranks, stages in pipelines.items())
    caps = tuple(map(min, zip(*(each.measured.max_activations for each in replicas), strict=True)))
    for each in own_order, order:
        _validate_once(microbatches, caps, placement, each)
    return PipelineStep(replicas=replicas, order=order, own_order=own_order)


def _join_stages(
    ranks: tuple[int, ...], records: list[StageRecord], placement: tuple[int, ...]
) -> Replica:
    microbatches, count = records[0].microbatches, len(records)
    for index, record in enumerate(records):
        shape = record.index, record.stages, record.microbatches, len(record.later_stages_ms) + 1
        if shape != (index, count, microbatches, placement.count(index)):
            raise ValueError("the ranks do not form one pipeline")

    own = [iter([(r.forward_ms, r.backward_ms, r.weight_ms), *r.later_stages_ms]) for r in records]
    forward_ms, backward_ms, weight_ms = zip(*(next(own[rank]) for rank in placement), strict=True)
    senders = records[: count_links(placement)]
    links = [link_timing(record, records[(record.index + 1) % count]) for record in senders]
    stalls_ms = tuple(record.stall_ms for record in records if record.stall_ms is not None)
    return Replica(
        ranks=ranks,
        measured=Problem(
            microbatches=microbatches,
            forward_ms=forward_ms,
            backward_ms=backward_ms,
            weight_ms=weight_ms,
            link_delay_ms=tuple(link.delay_ms for link in links),
            link_gap_ms=tuple(link.gap_ms for link in links),
            max_activations=tuple(record.max_activations for record in records),
            stage_ranks=placement,
        ),
        wait_ms=tuple(record.wait_ms for record in records),
        delegation=tuple(record.delegation for record in senders),
        synchronized=tuple(record.index for record in records if record.synchronized),
        stall_ms=stalls_ms if len(stalls_ms) == count else (),
        late_receives=all(record.order == record.own_order for record in records)
        and any(record.downstream and record.downstream.posted_ms for record in records),
    )


@lru_cache(maxsize=1024)
def _validate_once(
    microbatches: int, caps: tuple[int, ...], placement: tuple[int, ...], order: Order
) -> None:
    validate(Problem.even(microbatches, caps, placement), order)
