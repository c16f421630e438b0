"""One rank's part in a pipeline whose order and transports can change between steps."""

import logging
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from paceline.pipeline import Order, peak_activations, validate
from paceline.wire.directive import Directive, DirectiveError
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.directives import Agreement, Change
from paceline_torch._failsafe import guarded
from paceline_torch._measure.groups import collectives_begun
from paceline_torch._plugins.pipeline import schedules
from paceline_torch._plugins.pipeline.layout import Layout, group_of, stages_share_weights
from paceline_torch._plugins.pipeline.link import Carrier, Link
from paceline_torch._plugins.pipeline.memory import ActivationBudget
from paceline_torch._plugins.pipeline.sampling import Sample
from paceline_torch._plugins.pipeline.telemetry import StageTrace
from paceline_torch._plugins.pipeline.tracing import Trace
from paceline_torch._plugins.pipeline.transfers import Transfers

log = logging.getLogger("paceline")

_FIRST_SAMPLES, _SAMPLE_EVERY_STEPS = 2, 64
_SHARED_WEIGHTS = "two stages on a rank share a weight, whose gradient depends on their order"


class _Plan(NamedTuple):
    order: Order
    lowered: list[Any] | None
    """None leaves the schedule to itself."""


class Pipeline:
    def __init__(self, layout: Layout, max_activations: int | None, stock: bool) -> None:
        """`stock` is whether the layout's own order is the one that the schedule runs by itself."""
        self._layout, self._stock = layout, stock
        self._budget = ActivationBudget(layout, max_activations)
        self._transfers = Transfers(layout.device)
        # Even links first, or each would wait for the one before it, all along the pipeline.
        numbers = sorted(layout.neighbours, key=lambda number: number % 2)
        self._links = [Link(layout, number) for number in numbers]
        self._plan = self._planned(layout.own_order, {})
        self._steps = 0
        self.cannot_replan = ""
        self.traced: StageTrace | None = None
        name = f"pipeline-{zlib.crc32(repr(layout.own_order).encode())}"
        self.agreement = Agreement(name, self._check, self._prepare)

    @contextmanager
    def step(self, schedule: Any) -> Iterator[None]:
        """The plan in force runs even once Paceline is off, since the other ranks keep to it."""
        with ExitStack() as stack:
            trace = self._begin(schedule, stack)
            if self._plan.lowered:
                stack.enter_context(schedules.running(schedule, self._plan.lowered))
            delegates = {
                each.peer: each.carrier.delegate for each in self._links if each.carrier.delegate
            }
            if trace or delegates:
                transfers = partial(self._transfers.start, delegates, trace)
                stack.enter_context(schedules.carrying_transfers(transfers))
            yield

    @guarded
    def _begin(self, schedule: Any, stack: ExitStack) -> Trace:
        self.agreement.next_step()
        layout, sample = self._layout, None
        if self._steps < _FIRST_SAMPLES or self._steps % _SAMPLE_EVERY_STEPS == 0:
            sample = Sample(schedules.stages_of(schedule), layout.device)
        self._steps += 1

        trace, collectives = Trace(layout.device), collectives_begun(group_of(schedule))
        timing = partial(trace.wrap, schedules.stages_of(schedule))
        stack.enter_context(schedules.wrapping_operations(schedule, timing))
        if sample:  # around the timing, so that it is not taken for the stage's own work
            stack.enter_context(schedules.wrapping_operations(schedule, sample.wrap))
        stack.callback(self._end, schedule, trace, sample, collectives)
        return trace

    @guarded
    def _end(self, schedule: Any, trace: Trace, sample: Sample | None, collectives: int) -> None:
        layout = self._layout
        begun = collectives_begun(group_of(schedule)) - collectives
        trace.synchronized = begun >= layout.shape.microbatches
        if sample:
            self._learn(schedule, trace, sample)
        onward = (link.delegation for link in self._links if link.number == layout.index)
        order = self._plan.order[layout.index]
        cap = max(self._budget.cap, peak_activations(order))  # it may have shrunk since the check
        self.traced = StageTrace(layout, trace, order, cap, next(onward, "Off"))

    def _learn(self, schedule: Any, trace: Trace, sample: Sample) -> None:
        self.cannot_replan = (
            _SHARED_WEIGHTS if stages_share_weights(schedule) else sample.order_dependence
        )
        if self._plan.order == self._layout.own_order:
            # 1F1B's loop frees what it has sent. torch's runtime keeps it all to the step's end.
            sent = sum(traffic.sent_bytes for traffic in trace.traffic.values())
            retained = 0 if schedules.loaded_order(schedule) else sent
            self._budget.measured(sample.activation_bytes, retained)

    def _check(self, directive: Directive) -> None:
        layout = self._layout
        if directive.reduction:
            raise DirectiveError("unfit: a pipeline's gradients cannot be summed in the network")
        directive.check_asks_only("pipeline_order", "delegated_links")
        if (order := directive.pipeline_order) is not None:
            if self.cannot_replan:
                raise DirectiveError(f"unfit: {self.cannot_replan}")
            validate(layout.shape, order)
            self._budget.check(order[layout.index])
        rank = layout.ranks[layout.index]
        if rank in directive.delegated_links and layout.index not in layout.neighbours:
            raise DirectiveError(f"malformed: rank {rank} has no link to a later stage")

    def _prepare(self, directive: Directive, ballot: Ballot) -> Change:
        carriers = {link: link.prepare(directive, ballot) for link in self._links}
        plan = self._planned(directive.pipeline_order or self._layout.own_order, carriers)
        own = plan.order == self._layout.own_order

        def apply() -> None:
            self._plan = plan
            for link, carrier in carriers.items():
                link.switch(carrier)
            if not own:
                self._budget.note_use(plan.order[self._layout.index])
            whose = "the job's own" if own else "a new"
            log.warning("Paceline is switching to %s plan at step %d.", whose, self._steps)

        def discard() -> None:
            for link, carrier in carriers.items():
                link.discard(carrier)

        return Change(apply, discard)

    def _planned(self, order: Order, carriers: Mapping[Link, Carrier]) -> _Plan:
        """gloo sends nothing until it hears of the receive, so a late one pays the delay twice.

        On NCCL a receive that waits holds up later sends, so there they stay where torch puts them.
        """
        layout = self._layout
        delegated = {layout.neighbours[link.number] for link, c in carriers.items() if c.delegate}
        if order == layout.own_order and self._stock and not delegated:
            return _Plan(order, None)
        early = layout.neighbours.values() if layout.device.type == "cpu" else delegated
        return _Plan(order, schedules.lower(layout.shape, order, layout.index, layout.split, early))
