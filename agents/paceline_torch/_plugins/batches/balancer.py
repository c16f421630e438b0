"""The plug-in that moves samples off a slow rank, in a loop that consents with `balanced()`."""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn

from paceline.wire.batch_plan import SlowRanks, Team, form_teams, team_of
from paceline.wire.directive import Directive, DirectiveError
from paceline.wire.records import MAX_MICROBATCHES, MAX_TEXT_LENGTH, BatchRecord
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.directives import Change
from paceline_torch._c10d import check_gloo_group, timeout_of
from paceline_torch._failsafe import guarded
from paceline_torch._measure.collectives import timed_wait
from paceline_torch._measure.groups import Group, all_groups, group_for
from paceline_torch._measure.steps import training_device
from paceline_torch._measure.timing import capturing
from paceline_torch._observe import turn_on
from paceline_torch._plugins.batches import parallelism, samples
from paceline_torch._plugins.batches.deals import Deal, MovedDeal, Weigh
from paceline_torch._plugins.batches.exchange import Exchange, Offer, peers_of
from paceline_torch._plugins.batches.telemetry import BatchTrace
from paceline_torch._runtime import Runtime

log = logging.getLogger("paceline")

_NOT_DATA_PARALLEL = "the model is not one DDP or FSDP2 model over all ranks"
_OTHER_GROUPS = (
    "its ranks also exchange activations, so they may not each have samples of their own"
)
_JOINS = "it runs under join(), where a rank may leave the loop early"
_DETERMINISTIC = "the job asks for deterministic algorithms, and moving samples changes its bits"


class Balancer:
    """A job has one directive, so one model is rebalanced: the first, until a step lacks it."""

    instructions = ("slow_ranks",)

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._slow_ranks: SlowRanks = ()
        self._teams: list[Team] = []
        self._exchange: Exchange | None = None

        self._model: Callable[[], nn.Module | None] = lambda: None
        self._is_vacant = True
        self._device = torch.device("cpu")
        self._groups: set[Group | None] = set()
        self._obstacle = ""
        self._lockstep: bool | None = None
        """Whether every piece holds collectives. None until a step has had enough to tell."""

        self._trace: BatchTrace | None = None
        """This step's, once it has had a deal."""
        self._unfinished: Deal | None = None
        """A deal of which some share has not been run."""

    @classmethod
    def of(cls, model: nn.Module) -> "Balancer | None":
        """A plan in force is kept even once Paceline is off, since the other ranks keep to it."""
        runtime = turn_on()
        if not (runtime and runtime.run.is_distributed and torch.is_grad_enabled()) or capturing():
            return None
        balancer, inner = runtime.plugin(cls), parallelism.unwrapped(model)
        if balancer._is_vacant and balancer._model() is not inner:
            balancer._follow(inner)
        if balancer._model() is not inner:
            return None
        balancer._is_vacant = False
        return balancer

    def deal(
        self,
        microbatches: Sequence[Any],
        weigh: Weigh,
        whole: bool = False,
        may_cut: Callable[[Any], bool] = lambda _: True,
    ) -> Deal:
        """A collective call while a plan is in force.

        Args:
            whole: Microbatches are moved, and never cut.
            may_cut: Asked of each microbatch while a plan is in force.
        """
        if self._trace and not self._unfinished and not self._runtime.has_explicit_steps:
            guarded(self._runtime.next_step)(self._device)
            self._is_vacant = False
        record = self._describe(microbatches, whole)
        sizes = record.sizes if record else ()
        exchange, tried = self._exchange, self._unfinished
        if record and self._trace and not tried:
            self._trace.extend(record)
        elif record:
            self._trace = BatchTrace(record)

        # All ranks enter join() together, and one that has joined trades no offers.
        if not exchange or parallelism.is_joinable(self._model()):
            deal = Deal.unmoved(microbatches, weigh, sizes)
        elif tried and not self._runtime.all_ranks_say(f"abandoned/{exchange.deals}"):
            deal = tried.again(microbatches, weigh, sizes)
        else:
            offer = Offer(structure=0, lockstep=True, sizes=())
            if record and not record.obstacle and all(map(may_cut, microbatches)):
                offer = Offer(samples.structure_of(microbatches[0]), record.lockstep, sizes)
            moved = self._move(exchange, offer, microbatches, weigh)
            deal = moved or Deal.unmoved(microbatches, weigh, sizes)
        self._unfinished = deal
        return deal

    @contextmanager
    def running(self, deal: Deal, index: int) -> Iterator[None]:
        """Around one share's forward and backward pass."""
        is_last = index == len(deal.shares) - 1
        before = self._collectives_begun()
        if self._trace and before is not None:
            with self._trace.timing(deal.shares[index].size, self._runtime.waits, self._device):
                yield
            self._learn(before, in_the_middle=index > 0 and not is_last)
        else:
            yield
        if is_last:
            self._unfinished = None

    def check(self, directive: Directive) -> None:
        if directive.slow_ranks and self._obstacle:
            raise DirectiveError(f"unfit: {self._obstacle}")
        if directive.slow_ranks and torch.are_deterministic_algorithms_enabled():
            raise DirectiveError(f"unfit: {_DETERMINISTIC}")
        if any(rank >= dist.get_world_size() for rank, _ in directive.slow_ranks):
            raise DirectiveError("unfit: it names a rank that the job does not have")
        rank, ranks = self._runtime.run.rank, self._runtime.run.ranks
        teams = form_teams(ranks, directive.slow_ranks)
        if teams and not self._is_connected_for(teams):
            check_gloo_group(ranks, len(peers_of(rank, ranks, team_of(rank, teams))))

    def prepare(self, directive: Directive, ballot: Ballot) -> Change:
        teams = form_teams(ballot.ranks, directive.slow_ranks)
        exchange = self._exchange if teams else None
        if teams and not self._is_connected_for(teams):
            team = team_of(ballot.rank, teams)
            try:
                exchange = Exchange(ballot.store("samples"), team, self._timeout())
            except RuntimeError as error:
                raise DirectiveError(f"unreachable: {str(error).splitlines()[0]}") from None

        def apply() -> None:
            if exchange and directive.slow_ranks != self._slow_ranks:
                log.warning("Paceline is moving samples off a slow rank.")
            elif self._exchange and not exchange:
                log.warning("Paceline is giving ranks their own samples.")
            self._slow_ranks, self._teams, self._exchange = directive.slow_ranks, teams, exchange

        return Change(apply)

    def begin_step(self) -> None:
        self._unfinished = None

    def end_step(self) -> BatchTrace | None:
        trace, self._trace = self._trace, None
        self._is_vacant = trace is None
        return trace

    def close(self) -> None:
        if self._exchange:
            self._exchange.close()
        self._exchange, self._unfinished = None, None

    @guarded
    def _follow(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._device = training_device(next(model.parameters(), None))
        self._groups = {group_for(group) for group in parallelism.data_parallel_groups(model)}
        self._obstacle = "" if self._groups else _NOT_DATA_PARALLEL
        self._lockstep = None

    def _is_connected_for(self, teams: Sequence[Team]) -> bool:
        """Whether the same ranks would trade samples as now. All ranks give the same answer."""
        wanted = {(team.ranks, team.slow) for team in teams}
        return wanted == {(team.ranks, team.slow) for team in self._teams}

    def _move(
        self, exchange: Exchange, offer: Offer, microbatches: Sequence[Any], weigh: Weigh
    ) -> MovedDeal | None:
        """None, on all ranks, if any rank's samples cannot be moved in this step."""
        exchange.timeout = self._timeout()
        rank = self._runtime.run.rank
        team = team_of(rank, self._teams)
        plan = timed_wait(lambda: exchange.plan(offer, team), "rebalancing")
        if not plan:
            return None
        return MovedDeal.by_plan(plan, exchange, rank, microbatches, weigh, offer.sizes)

    def _timeout(self) -> timedelta:
        return timeout_of(cast(dist.ProcessGroup, dist.group.WORLD), self._device)

    @guarded
    def _describe(self, microbatches: Sequence[Any], whole: bool) -> BatchRecord:
        obstacle, sizes, model = self._obstacle, tuple[int, ...](), self._model()
        try:
            sizes = tuple(map(samples.count_samples, microbatches))
            if len(set(map(samples.structure_of, microbatches))) > 1:
                obstacle = "a step's microbatches differ in their keys or types"
        except samples.NotByRow as error:
            obstacle = obstacle or str(error)
        if parallelism.is_joinable(model):
            obstacle = _JOINS
        if torch.are_deterministic_algorithms_enabled():
            obstacle = _DETERMINISTIC
        if len(microbatches) > MAX_MICROBATCHES:
            obstacle, sizes = f"a step has more than {MAX_MICROBATCHES} microbatches", ()
        return BatchRecord(
            sizes=(1,) * len(sizes) if whole else sizes,
            lockstep=self._lockstep is not False,
            obstacle=obstacle[:MAX_TEXT_LENGTH],
            slow_ranks=len(self._slow_ranks),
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
