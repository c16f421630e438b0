"""Chooses the groups whose all-reduces are timed or summed in the network, and their routes."""

from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

import torch

from paceline.wire.directive import Directive, DirectiveError, Reduction
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._measure.groups import Group, group_for
from paceline_torch._measure.waits import StepWaits
from paceline_torch._plugins.routes.holders import why_unmovable
from paceline_torch._plugins.routes.reduction.aggregated import Aggregated
from paceline_torch._plugins.routes.reduction.collnet import InSwitches, why_no_collnet
from paceline_torch._plugins.routes.reduction.gradients import gradient_values, sole_ddp_model
from paceline_torch._plugins.routes.reduction.telemetry import ReductionTrace
from paceline_torch._plugins.routes.reduction.timed import Timed
from paceline_torch._plugins.routes.route import Route

_LEAST_SHARE = 0.1
"""A group that all-reduces less than this, beside the one that does most, stays on the ring."""


class Reductions:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._ddp_passes = 1
        self._values_a_step = WeakKeyDictionary[Group, int]()
        """What each group all-reduced in the last step that was timed."""
        self._collnet_failure = ""

    @property
    def is_possible(self) -> bool:
        return bool(sole_ddp_model()) or not self._why_no_collnet()

    def check(self, reduction: Reduction) -> None:
        if reduction.mode == "aggregator" and not sole_ddp_model():
            raise DirectiveError("unfit: the job is not one DDP model over all ranks, with no hook")
        if reduction.mode == "collnet" and (reason := self._why_no_collnet()):
            raise DirectiveError(f"unfit: {reason}")

    def wants(self, group: Group, reduction: Reduction | None) -> bool:
        """Whether this rank would have the group timed, or summed in the network."""
        if model := sole_ddp_model():
            return group is group_for(model.process_group)
        if group.backend(self._device) != "nccl" or why_unmovable(group, self._device):
            return False
        if not group.has_collectives:  # NCCL may have no communicator for them yet
            return False
        values = dict(self._values_a_step)
        most = max(values.values(), default=0)
        return not reduction or values.get(group, 0) >= _LEAST_SHARE * most

    def route(
        self, group: Group, nodes: Sequence[Sequence[int]], directive: Directive, ballot: Ballot
    ) -> Route:
        device, reduction = self._device, directive.reduction
        if not reduction:
            return Timed(group, device, len(nodes))
        values = int(ballot.decide(f"values/{group.name}", str(self._values_of(group))))
        if reduction.mode == "aggregator":
            return Aggregated(group, device, nodes, directive, values, ballot)
        return InSwitches(group, device, len(nodes), reduction, values, ballot.store(group.name))

    def end_step(self, routes: Iterable[Route], waits: StepWaits) -> ReductionTrace | None:
        """The trace of the group that has all-reduced most."""
        model = sole_ddp_model()
        if group := model and group_for(model.process_group):
            self._ddp_passes = group.ddp_passes or self._ddp_passes
        traces = []
        for route in routes:
            if isinstance(route, InSwitches) and route.why_lost:
                self._collnet_failure = route.why_lost
            if isinstance(route, Timed) and (trace := route.take_trace()):
                self._values_a_step[route.group] = trace.values
                traces.append(trace)
        if trace := max(traces, key=lambda each: each.values, default=None):
            trace.end_step(waits, has_collnet=not self._why_no_collnet())
        return trace

    def _values_of(self, group: Group) -> int:
        if model := sole_ddp_model():
            return self._ddp_passes * gradient_values(model)
        return self._values_a_step.get(group, 0)

    def _why_no_collnet(self) -> str:
        return self._collnet_failure or why_no_collnet(self._device)
