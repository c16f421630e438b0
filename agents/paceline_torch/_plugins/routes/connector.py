"""Connects the routes and probes of a plan in the background, before the job switches."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch

from paceline.wire.directive import Directive, DirectiveError
from paceline.wire.ring_order import ring_order
from paceline_torch._agreement.ballot import YES, Ballot
from paceline_torch._c10d import MOST_GLOO_RANKS
from paceline_torch._measure.groups import Group
from paceline_torch._plugins.routes import reordered
from paceline_torch._plugins.routes.determinism import ExitVote
from paceline_torch._plugins.routes.detour import Detour
from paceline_torch._plugins.routes.holders import why_unmovable
from paceline_torch._plugins.routes.plan import GroupProbe, Plan
from paceline_torch._plugins.routes.probe import Probe
from paceline_torch._plugins.routes.reduction.reductions import Reductions
from paceline_torch._plugins.routes.resources import Needs
from paceline_torch._plugins.routes.route import Route
from paceline_torch._plugins.routes.selection import Selection, Spread, has_ended, uses_trees
from paceline_torch._plugins.routes.sprayed import Sprayed

DESTROYED = "unfit: the job has destroyed the process group"


class Connector:
    """It runs on the agreement's thread."""

    def __init__(self, device: torch.device, selection: Selection, reductions: Reductions) -> None:
        self._device = device
        self._selection = selection
        self._reductions = reductions

    def connect(self, plan: Plan, directive: Directive, ballot: Ballot) -> None:
        """Fills the plan with its routes and probes. All ranks do so at once."""
        if not (plan.request or (plan.replaces_routes and any(plan.setting))):
            return
        routed, probed = self._to_route(plan, ballot), self._to_probe(plan, ballot)
        self._agree_on_room(plan, routed, probed, ballot)
        for spread in routed:
            if route := self._route(spread, directive, ballot):
                plan.resources.callback(route.close)
                votes = ballot.store(f"exit/{route.group.name}")
                exit_vote = None if plan.only_timed else ExitVote(route.group, self._device, votes)
                plan.detours[route.group] = Detour(route, exit_vote)
                plan.resources.callback(plan.detours.clear)
        for group, nodes in probed:
            probe = Probe(group, nodes, self._device, ballot)
            plan.resources.callback(probe.close)
            plan.probes.append(GroupProbe(group, probe, ballot.store(f"meeting/{group.name}")))
            plan.resources.callback(plan.probes.clear)
        # If that has happened meanwhile, `close` may have missed some of these.
        if any(has_ended(group) for group, _ in (*routed, *probed)):
            raise DirectiveError(DESTROYED)

    def _to_route(self, plan: Plan, ballot: Ballot) -> list[Spread]:
        setting = plan.setting
        if not plan.replaces_routes:
            return []
        if plan.only_timed or setting.reduction:
            wants = partial(self._reductions.wants, reduction=setting.reduction)
            return self._selection.choose("summed", (), ballot, wants)
        if not any(setting):
            return []
        return self._selection.choose("routed", setting.groups, ballot, lambda g: g.has_collectives)

    def _to_probe(self, plan: Plan, ballot: Ballot) -> list[Spread]:
        if not (plan.request and plan.request.links):
            return []
        return self._selection.choose("probed", plan.request.groups, ballot)

    def _agree_on_room(
        self, plan: Plan, routed: Sequence[Spread], probed: Sequence[Spread], ballot: Ballot
    ) -> None:
        """No rank connects until all can, since gloo would wait a minute for one that does not."""
        objection = ""
        try:
            check_movable([group for group, _ in routed], self._device)
            self._needs(plan, routed, probed).check()
        except DirectiveError as error:
            objection = str(error)
        if (outcome := ballot.vote("room", objection)) != YES:
            raise DirectiveError(outcome)

    def _needs(self, plan: Plan, routed: Sequence[Spread], probed: Sequence[Spread]) -> Needs:
        needs, setting = Needs(self._device), plan.setting
        for group, _ in routed:
            if setting.reduction and setting.reduction.aggregators:
                needs.descriptors += min(group.ranks, MOST_GLOO_RANKS)
                needs.descriptors += len(setting.reduction.aggregators)
            elif setting.reduction:
                needs.add_connections(group)
            elif setting.multipath:
                needs.add_multipath()
            elif setting.avoided_links:
                needs.add_reordered_ring(group)
        for group, _ in probed:
            needs.add_probe(group)
        return needs

    def _route(self, spread: Spread, directive: Directive, ballot: Ballot) -> Route | None:
        """None if the group uses no link that is to be avoided."""
        (group, nodes), device = spread, self._device
        if directive.reduction or not (directive.multipath or directive.avoided_links):
            return self._reductions.route(group, nodes, directive, ballot)
        node_of = self._selection.node_of
        avoided = [tuple(map(node_of, link)) for link in directive.avoided_links]
        ranks_on = {node_of(ranks[0]): ranks for ranks in nodes}
        has_trees = uses_trees(group, device) and not directive.multipath
        if not (names := ring_order(list(ranks_on), avoided, trees=has_trees)):
            raise DirectiveError(f"unfit: no order of process group {group.name} avoids the links")
        order = [rank for name in names for rank in ranks_on[name]]
        if directive.multipath:
            return Sprayed(group, order, device, ballot)
        if names == list(ranks_on):
            return None
        return reordered.Reordered(group, order, device, ballot.store(group.name))


def check_movable(groups: Iterable[Group], device: torch.device) -> None:
    """Raises DirectiveError unless each of the groups may take another route."""
    for group in groups:
        if has_ended(group):
            raise DirectiveError(DESTROYED)
        if reason := why_unmovable(group, device):
            raise DirectiveError(f"unfit: process group {group.name} cannot move: {reason}")
