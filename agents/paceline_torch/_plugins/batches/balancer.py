"""One model's part in rebalancing: it follows directives, and deals out each step's samples."""

import logging
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import nn

from paceline.wire.batch_plan import Piece, Plan, SlowRanks, plan_batch
from paceline.wire.channels import TELEMETRY_DIR_ENV
from paceline.wire.directive import Directive, DirectiveError
from paceline.wire.records import MAX_MICROBATCHES, MAX_TEXT_LENGTH, BatchRecord
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.directives import Change
from paceline_torch._c10d import timeout_of
from paceline_torch._failsafe import guarded
from paceline_torch._heartbeat import HeartbeatSender
from paceline_torch._measure.collectives import timed_wait
from paceline_torch._measure.groups import Group, all_groups, group_for
from paceline_torch._observe import observe, training_device
from paceline_torch._plugins.batches import parallelism, samples
from paceline_torch._plugins.batches.exchange import Exchange, Offer
from paceline_torch._plugins.batches.telemetry import BatchTrace
from paceline_torch._plugins.routes.follower import Follower

log = logging.getLogger("paceline")

_NOT_DATA_PARALLEL = "the model is not one DDP or FSDP2 model over all ranks"
_OTHER_GROUPS = (
    "its ranks also exchange activations, so they may not each have samples of their own"
)
_JOINS = "it runs under join(), where a rank may leave the loop early"


class Share(NamedTuple):
    """A microbatch, or a part of one, for this rank to run."""

    batch: Any
    weight: Any
    rank: int
    """The one that loaded it."""
    size: int


@dataclass
class Deal:
    """What this rank runs in one step."""

    shares: list[Share]
    helpers: Sequence[int] = ()
    """The ranks that run some of this one's samples."""
    trace: BatchTrace | None = None


class Balancer:
    """A job has one directive, so only one model is rebalanced: the first, while it lives."""

    _current: "Balancer | None" = None
    _told = False

    def __init__(self, model: nn.Module, device: torch.device, follower: Follower) -> None:
        self._model, self._rank = weakref.ref(model), dist.get_rank()
        self._device, self._follower = device, follower
        self._groups = {group_for(group) for group in parallelism.data_parallel_groups(model)}
        self._obstacle = "" if self._groups else _NOT_DATA_PARALLEL
        self._lockstep: bool | None = None
        """Whether every piece holds collectives. None until a step has had enough to tell."""
        self._exchange: Exchange | None = None
        self._slow_ranks: SlowRanks = ()
        follower.rebalancing = self
        weakref.finalize(model, setattr, follower, "rebalancing", None)
        if not HeartbeatSender.current:
            observe()

    @classmethod
    def of(cls, model: nn.Module) -> "Balancer | None":
        """A plan in force is kept even once Paceline is off, since the other ranks keep to it."""
        inner = parallelism.unwrapped(model)
        if not (cls._current and cls._current._model() is not None):
            cls._current = cls._start(inner)
        mine = cls._current and cls._current._model() is inner and torch.is_grad_enabled()
        return cls._current if mine else None

    @classmethod
    @guarded
    def _start(cls, model: nn.Module) -> "Balancer | None":
        if not (TELEMETRY_DIR_ENV in os.environ and dist.is_initialized()):
            return None
        device = training_device(next(model.parameters(), None))
        if follower := Follower.started(device):
            return cls(model, device, follower)
        if not cls._told:
            log.warning("Not rebalancing, since the job has a pipeline.")
        cls._told = True
        return None

    def deal(
        self,
        microbatches: Sequence[Any],
        weigh: Callable[[Any], Any],
        whole: bool = False,
        may_cut: Callable[[Any], bool] = lambda _: True,
    ) -> Deal:
        """A collective call while a plan is in force.

        Args:
            weigh: Gives a microbatch, or a part of one, its weight. That travels with it.
            whole: Microbatches are moved, and never cut.
            may_cut: Asked of each microbatch while a plan is in force.
        """
        guarded(self._follower.begin_step)()
        record = self._describe(microbatches, whole)
        deal = Deal([])
        if record:
            record = replace(record, slow_ranks=len(self._slow_ranks))
            deal.trace = BatchTrace(record, self._device)
        if self._slow_ranks and (exchange := self._exchange):
            offer = Offer(0, True, ())
            if record and not record.obstacle and all(map(may_cut, microbatches)):
                offer = Offer(samples.structure_of(microbatches[0]), record.lockstep, record.sizes)
            offers = timed_wait(lambda: exchange.offers(offer), "rebalancing")
            if all(each.sizes and each.structure == offer.structure for each in offers):
                sizes, lockstep = tuple(o.sizes for o in offers), any(o.lockstep for o in offers)
                plan = plan_batch(sizes, self._slow_ranks, lockstep)
                return self._follow(plan, exchange, microbatches, weigh, offer.sizes, deal)
        own = record.sizes if record and record.sizes else [1] * len(microbatches)
        deal.shares = [
            Share(batch, weigh(batch), self._rank, size)
            for batch, size in zip(microbatches, own, strict=True)
        ]
        return deal

    @contextmanager
    def running(self, deal: Deal, index: int) -> Iterator[None]:
        """Around one share's forward and backward pass."""
        if not deal.trace:
            yield
            return
        before = self._collectives_begun()
        with deal.trace.timing(deal.shares[index].size):
            yield
        self._learn(before or {}, in_the_middle=0 < index < len(deal.shares) - 1)
        if index == len(deal.shares) - 1:
            guarded(self._follower.end_step)(deal.trace)

    def own_total(self, deal: Deal, values: Sequence[Any]) -> Any:
        """The sum of the shares' values over what this rank loaded, wherever that was run."""
        by_rank = defaultdict(list)
        for share, value in zip(deal.shares, values, strict=True):
            by_rank[share.rank].append(value)
        total = sum(by_rank.pop(self._rank))
        if (by_rank or deal.helpers) and (exchange := self._exchange):
            theirs = {rank: float(sum(own)) for rank, own in by_rank.items()}
            returned = timed_wait(lambda: exchange.swap(theirs, deal.helpers), "rebalancing")
            total = total + sum(returned.values())
        return total

    def _follow(
        self,
        plan: Plan,
        exchange: Exchange,
        microbatches: Sequence[Any],
        weigh: Callable[[Any], Any],
        sizes: tuple[int, ...],
        deal: Deal,
    ) -> Deal:
        def own(piece: Piece) -> Any:
            batch, is_whole = microbatches[piece.microbatch], piece.size == sizes[piece.microbatch]
            return batch if is_whole else samples.rows_of(batch, piece.start, piece.stop)

        def packed(batch: Any) -> list[object]:
            # A copy, since a slice is saved with all of the tensor that it views.
            return [weigh(batch), [t.to("cpu", copy=True) for t in samples.tensors_of(batch)]]

        outgoing = {
            rank: gifts
            for rank, pieces in enumerate(plan)
            if rank != self._rank
            and (gifts := [packed(own(p)) for p in pieces if p.rank == self._rank])
        }
        senders = sorted({piece.rank for piece in plan[self._rank]} - {self._rank})
        received = timed_wait(lambda: exchange.swap(outgoing, senders), "rebalancing")
        for piece in plan[self._rank]:
            if piece.rank == self._rank:
                weight = weigh(batch := own(piece))
            else:
                weight, tensors = received[piece.rank].pop(0)
                batch = samples.shaped_like(microbatches[0], tensors)
            deal.shares.append(Share(batch, weight, piece.rank, piece.size))
        deal.helpers = list(outgoing)
        return deal

    @guarded
    def _describe(self, microbatches: Sequence[Any], whole: bool) -> BatchRecord:
        obstacle, sizes, model = self._obstacle, tuple[int, ...](), self._model()
        try:
            sizes = tuple(map(samples.count_samples, microbatches))
            if len(set(map(samples.structure_of, microbatches))) > 1:
                obstacle = "a step's microbatches differ in their keys or types"
        except samples.NotByRow as error:
            obstacle = obstacle or str(error)
        if model is not None and parallelism.is_joinable(model):
            obstacle = _JOINS
        if len(microbatches) > MAX_MICROBATCHES:
            obstacle, sizes = f"a step has more than {MAX_MICROBATCHES} microbatches", ()
        return BatchRecord(
            sizes=(1,) * len(sizes) if whole else sizes,
            lockstep=self._lockstep is not False,
            obstacle=obstacle[:MAX_TEXT_LENGTH],
        )

    @guarded
    def _collectives_begun(self) -> dict[Group, int]:
        return {group: group.begun for group in all_groups()}

    @guarded
    def _learn(self, before: dict[Group, int], in_the_middle: bool) -> None:
        """DDP uses its group in a step's first and last pass. FSDP and others do in every one."""
        used = {group for group, begun in before.items() if group.begun != begun}
        if any(group not in self._groups and group.id != id(dist.group.WORLD) for group in used):
            self._obstacle = self._obstacle or _OTHER_GROUPS
        if in_the_middle:
            self._lockstep = bool(self._lockstep or used)

    def check(self, directive: Directive) -> None:
        if directive.slow_ranks and self._obstacle:
            raise DirectiveError(f"unfit: {self._obstacle}")
        if any(rank >= dist.get_world_size() for rank, _ in directive.slow_ranks):
            raise DirectiveError("unfit: it names a rank that the job does not have")

    def prepare(self, directive: Directive, ballot: Ballot) -> Change:
        exchange = None
        if directive.slow_ranks:
            try:
                world = cast(dist.ProcessGroup, dist.group.WORLD)
                exchange = self._exchange or Exchange(
                    ballot.store("samples"), timeout_of(world, self._device)
                )
            except RuntimeError as error:
                raise DirectiveError(f"unreachable: {str(error).splitlines()[0]}") from None

        def apply() -> None:
            if exchange and directive.slow_ranks != self._slow_ranks:
                log.warning("Paceline is moving samples off a slow rank.")
            elif self._exchange and not exchange:
                log.warning("Paceline is giving ranks their own samples.")
            self._slow_ranks, self._exchange = directive.slow_ranks, exchange

        return Change(apply)
