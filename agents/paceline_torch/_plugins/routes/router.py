"""Turns a directive into routes for the job's collectives, and switches to them."""

import atexit
import logging
import os
import socket
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from paceline.wire.directive import TIMED_STEPS, Directive, DirectiveError, ProbeRequest, Reduction
from paceline.wire.links import Link
from paceline.wire.records import MAX_LINKS, CollectivesRecord
from paceline.wire.ring_order import ring_order
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.directives import PREPARED, Change
from paceline_torch._c10d import MOST_GLOO_RANKS, check_gloo_group
from paceline_torch._descriptors import check_descriptors
from paceline_torch._measure.ddp import is_inside_backward
from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes.communicator import CannotStart
from paceline_torch._plugins.routes.determinism import DETERMINISTIC, ExitVote
from paceline_torch._plugins.routes.models import (
    Survey,
    any_hooks,
    count_models,
    has_ended,
    survey_models,
    use_groups,
)
from paceline_torch._plugins.routes.probe import Probe
from paceline_torch._plugins.routes.reduction.route import Reducing, check_reduction
from paceline_torch._plugins.routes.reduction.telemetry import ReductionTrace
from paceline_torch._plugins.routes.reordered import Reordered
from paceline_torch._plugins.routes.route import Route
from paceline_torch._plugins.routes.sprayed import Sprayed
from paceline_torch._plugins.routes.stand_in import StandIn
from paceline_torch._transport.window import DESCRIPTORS

log = logging.getLogger("paceline")

INSTRUCTIONS = "avoided_links", "multipath", "probe", "reduction"
_DESTROYED = "unfit: the job has destroyed its model's process group"
_INSIDE_BACKWARD = "the optimizer steps inside the backward pass"
_FREE_GPU_BYTES = 2**30
"""Room for a new communicator, and for a layer's copy in the ring's order."""


class _Setting(NamedTuple):
    """What a directive says of routes."""

    reduction: Reduction | None = None
    multipath: bool = False
    avoided_links: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, directive: Directive) -> "_Setting":
        reduction = directive.reduction and replace(directive.reduction, ticket="")
        return cls(reduction, directive.multipath, directive.avoided_links)

    @property
    def in_words(self) -> str:
        if self.reduction:
            return f"the {self.reduction.mode}"
        other = "a ring in another order" if self.avoided_links else "the job's own ring"
        return "many paths" if self.multipath else other


@dataclass
class _Plan:
    """What has been made ready for one directive."""

    setting: _Setting
    request: ProbeRequest | None
    """A request for a probe, unless it has been answered already."""
    only_timed: bool
    """Whether DDP's buckets stay on the job's own group, and are timed for a few steps."""
    replaces_routes: bool
    routes: list[Route] = field(default_factory=list)
    stand_ins: dict[Group, StandIn] = field(default_factory=dict)
    probes: list[tuple[Group, Probe]] = field(default_factory=list)
    resources: ExitStack = field(default_factory=ExitStack)
    """Closes all of these, unless the plan is applied."""


class Router:
    """`check` and `prepare` run on the agreement's thread, and all else on the job's."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._survey, self._models = device, Survey(), 0
        self._setting = _Setting()
        self._routes: list[Route] = []
        self._stand_ins: dict[Group, StandIn] = {}
        self._prepared = ExitStack()
        """Closes what has been made ready for a directive that is not applied yet."""
        self._node_of: list[str] = []
        """Each rank's node. It is gathered once."""
        self._step_bytes, self._ddp_passes = dict[Group, int](), 1
        self._probed, self._links, self._probes = 0, tuple[Link, ...](), ExitStack()
        self._timed_steps_left, self._was_aided = 0, False
        self._obstacle = ""
        if os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size()):
            self._obstacle = "all of the job's ranks are on one node"

    @property
    def record(self) -> CollectivesRecord | None:
        if not self._survey.groups:
            return None
        return CollectivesRecord(
            obstacle=self._survey.obstacle or self._obstacle,
            is_reducible=bool(self._survey.ddp_values),
            was_aided=self._was_aided,
            multipath=self._setting.multipath,
            avoided_links=self._setting.avoided_links,
            probe=self._probed,
            links=self._links,
        )

    def begin_step(self) -> None:
        if self._is_survey_stale():
            self._models, self._survey = count_models(), survey_models()
        for group in self._survey.groups:
            group.sent_bytes = group.ddp_passes = 0
        if is_inside_backward():  # DDP's reducer may hold its lock, and is using its group
            self._obstacle = _INSIDE_BACKWARD
            return
        if torch.are_deterministic_algorithms_enabled():
            self._obstacle = DETERMINISTIC
        self._probes.close()
        self._tend_routes()
        self._timed_steps_left -= 1
        if not self._timed_steps_left:  # timing uses the job's group, so a rank may stop alone
            self._use([], {})

    def end_step(self, was_timed: bool) -> ReductionTrace | None:
        for group in self._survey.groups:
            if was_timed and not self._routes:
                self._step_bytes[group] = group.sent_bytes
            self._ddp_passes = group.ddp_passes or self._ddp_passes
        return next((r.take_trace() for r in self._routes if isinstance(r, Reducing)), None)

    def check(self, directive: Directive) -> None:
        if not any(getattr(directive, name) for name in INSTRUCTIONS):
            return
        if not (record := self.record) or record.obstacle:
            raise DirectiveError(f"unfit: {record.obstacle if record else 'it has no such model'}")
        if any(map(has_ended, self._survey.groups)):
            raise DirectiveError(_DESTROYED)
        if any(rank >= dist.get_world_size() for link in directive.avoided_links for rank in link):
            raise DirectiveError("unfit: it names a rank that the job does not have")
        if directive.reduction:
            check_reduction(directive.reduction, self._survey.ddp_values)
        backends = {group.backend(self._device) for group in self._survey.groups}
        if unknown := backends - {"gloo", "nccl"}:
            raise DirectiveError(f"unfit: it takes gloo or NCCL, and not {unknown.pop()}")
        self._check_resources(directive)

    def prepare(self, directive: Directive, ballot: Ballot) -> Change:
        plan = self._plan(directive)
        self._prepared = plan.resources
        try:
            self._connect(plan, directive, ballot)
        except (DirectiveError, OSError, RuntimeError) as error:
            objection = str(error)
            if not isinstance(error, DirectiveError):
                objection = f"unreachable: {objection.splitlines()[0]}"
            # The vote comes first, or a rank that is still connecting would blame the closing.
            with plan.resources:
                raise DirectiveError(ballot.vote(PREPARED, objection)) from None
        except BaseException:
            plan.resources.close()
            raise
        apply = partial(self._apply, plan, directive)
        return Change(apply, plan.resources.close, partial(self._objection, plan))

    def close(self) -> None:
        """Lets go of all routes and probes at once, and waits for no other rank."""
        with ExitStack() as closing:
            closing.callback(Reducing.forget_destroyed_collnet)
            closing.callback(self._prepared.close)
            closing.callback(self._probes.close)
            closing.callback(self._use, [], {})
            for route in self._routes:
                closing.callback(route.interrupt)
        self._setting = _Setting()

    def _stop_at_exit(self) -> None:
        """Leaves no thread in torch, and no Python object in DDP's reducer, for the shutdown.

        It frees nothing, since ending a communicator may wait for peers that have gone.
        """
        use_groups({})
        for route in self._routes:
            route.interrupt()

    def _plan(self, directive: Directive) -> _Plan:
        setting, request = _Setting.of(directive), directive.probe
        if request and request.time == self._probed:
            request = None
        # A reduction that is asked for afresh may be one that has been lost, and is made anew.
        is_kept = setting == self._setting and bool(request or not setting.reduction)
        only_timed = bool(request and request.buckets and setting == _Setting())
        return _Plan(setting, request, only_timed, replaces_routes=only_timed or not is_kept)

    def _connect(self, plan: _Plan, directive: Directive, ballot: Ballot) -> None:
        """Fills the plan with its routes and probes. All ranks do so at once."""
        if not (plan.request or any(plan.setting)):
            return
        if not self._node_of:
            self._node_of = ballot.gather("nodes", _own_node())
        groups = self._survey.groups
        for group, nodes in self._groups_across_nodes():
            if plan.only_timed or (plan.replaces_routes and any(plan.setting)):
                route = self._route(group, nodes, directive, ballot)
                plan.resources.callback(route.close)
                plan.routes.append(route)
                vote = ExitVote(group, self._device, ballot.store(f"exit/{group.name}"))
                plan.stand_ins[group] = StandIn(route, vote)
                plan.resources.callback(plan.stand_ins.clear)
            if plan.request and plan.request.links:
                probe = Probe(group, nodes, self._device, ballot)
                plan.resources.callback(probe.close)
                plan.probes.append((group, probe))
        if any(map(has_ended, groups)):  # meanwhile, so `close` may have missed some of these
            raise DirectiveError(_DESTROYED)

    def _objection(self, plan: _Plan) -> str:
        has_work = plan.routes or plan.probes or (plan.replaces_routes and self._routes)
        return f"unfit: {_INSIDE_BACKWARD}" if has_work and is_inside_backward() else ""

    def _apply(self, plan: _Plan, directive: Directive) -> None:
        plan.resources.pop_all()
        self._was_aided |= bool(directive.remediation)
        if plan.replaces_routes:
            self._switch(plan)
        if plan.request:
            self._probed = plan.request.time
            self._links = tuple(self._run(plan.probes))[:MAX_LINKS]

    def _switch(self, plan: _Plan) -> None:
        setting = plan.setting
        for route in plan.routes.copy():
            try:
                route.start()
            except CannotStart as error:
                self._give_up(str(error))
                plan.routes.remove(route)
                del plan.stand_ins[route.group]
                if not plan.routes:
                    setting = _Setting()
        if setting != self._setting:
            log.warning("Paceline is moving the collectives to %s.", setting.in_words)
        self._setting = setting
        self._timed_steps_left = TIMED_STEPS if plan.only_timed else -1
        self._use(plan.routes, plan.stand_ins)
        for route in plan.routes:
            route.begin_step(plan.stand_ins[route.group].ddp_models)

    def _give_up(self, reason: str) -> None:
        """No other communicator is tried, since each failure may leave a thread behind."""
        log.warning("%s. Training goes on.", reason)
        self._obstacle = reason

    def _is_survey_stale(self) -> bool:
        if self._routes and not self._survey.obstacle and any_hooks():
            return True
        return self._models != count_models() or any(map(has_ended, self._survey.groups))

    def _tend_routes(self) -> None:
        """Lets go of each route whose group is destroyed, or that all its ranks have left."""
        for route in self._routes.copy():
            if has_ended(route.group):
                route.interrupt()
                self._drop(route)
            elif vote := self._stand_ins[route.group].exit_vote:
                vote.begin_step()
                route.begin_step(self._stand_ins[route.group].ddp_models)
            else:
                self._obstacle = DETERMINISTIC
                self._drop(route)

    def _drop(self, route: Route) -> None:
        self._routes.remove(route)
        self._stand_ins.pop(route.group).retire()
        use_groups(self._stand_ins)
        route.close()
        if not self._routes:
            self._setting = _Setting()
            atexit.unregister(self._stop_at_exit)

    def _check_resources(self, directive: Directive) -> None:
        """Raises DirectiveError if this rank cannot spare what the directive would take."""
        is_new = _Setting.of(directive) != self._setting
        reorders = is_new and directive.avoided_links and not directive.multipath
        probes = directive.probe and directive.probe.links
        descriptors = 0
        for group in self._survey.groups:
            is_nccl = group.backend(self._device) == "nccl"
            if is_nccl and (probes or reorders):
                free_bytes, _ = torch.cuda.mem_get_info(self._device)
                if free_bytes < _FREE_GPU_BYTES:
                    raise DirectiveError(
                        "unfit: a GPU has less than 1 GiB free for a new communicator"
                    )
            if reorders and not is_nccl:
                check_gloo_group(group.ranks)
            if reorders:
                descriptors += DESCRIPTORS if is_nccl else group.ranks
            if is_new and directive.multipath:
                descriptors += DESCRIPTORS
            if probes:  # one round's connections may still be open in the next
                descriptors += 2 * DESCRIPTORS
        if is_new and directive.reduction:
            descriptors += min(dist.get_world_size(), MOST_GLOO_RANKS)
            descriptors += len(directive.reduction.aggregators)
        if descriptors:
            check_descriptors(descriptors)

    def _groups_across_nodes(self) -> Iterator[tuple[Group, list[list[int]]]]:
        """The models' groups that span several nodes, each with its global ranks node by node."""
        for group in self._survey.groups:
            by_node = defaultdict[str, list[int]](list)
            for rank in group.members:
                by_node[self._node_of[rank]].append(rank)
            if len(by_node) > 1:
                yield group, list(by_node.values())

    def _route(
        self, group: Group, nodes: Sequence[Sequence[int]], directive: Directive, ballot: Ballot
    ) -> Route:
        device = self._device
        if directive.reduction or not (directive.multipath or directive.avoided_links):
            passes = int(ballot.decide("passes", str(self._ddp_passes)))
            values = passes * self._survey.ddp_values
            return Reducing(group, nodes, device, values, directive, ballot)
        avoided = [tuple(self._node_of[rank] for rank in link) for link in directive.avoided_links]
        ranks_on = {self._node_of[ranks[0]]: ranks for ranks in nodes}
        if not (names := ring_order(list(ranks_on), avoided)):
            raise DirectiveError(f"unfit: no order of process group {group.name} avoids the links")
        order = [rank for name in names for rank in ranks_on[name]]
        if directive.multipath:
            return Sprayed(group, order, device, ballot)
        if names == list(ranks_on):
            return Route(group, device)
        return Reordered(group, order, device, ballot.store(group.name))

    def _run(self, probes: Sequence[tuple[Group, Probe]]) -> Iterator[Link]:
        for group, probe in probes:
            self._probes.callback(probe.close)
            self._await_all(group)
            yield from probe.run(self._step_bytes.get(group, 0))
            if probe.failure:
                self._give_up(probe.failure)

    def _await_all(self, group: Group) -> None:
        """Waits for the group's ranks, since a late one's traffic would pass for a slow link."""
        sprayed = (r for r in self._routes if r.group is group and isinstance(r, Sprayed))
        token = torch.zeros(group.ranks, device=self._device)
        next(sprayed, Route(group, self._device)).all_reduce(token, dist.AllreduceOptions()).wait()
        token.cpu()  # on CUDA, the host has not waited yet

    def _use(self, routes: list[Route], stand_ins: dict[Group, StandIn]) -> None:
        """Leads the models to these routes, and closes the ones that they have taken so far."""
        if not (routes or self._routes):
            return
        use_groups(stand_ins)
        for stand_in in self._stand_ins.values():
            stand_in.retire()
        ended, self._routes, self._stand_ins = self._routes, routes, stand_ins
        for route in ended:
            route.close()
        atexit.unregister(self._stop_at_exit)
        if routes:
            atexit.register(self._stop_at_exit)


def _own_node() -> str:
    name = os.environ.get("GROUP_RANK") or socket.gethostname()
    return f"{zlib.crc32(name.encode()):x}"
