"""One rank's part in a pipeline whose order and transports can change between steps."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from paceline.pipeline import Order, peak_activations, validate
from paceline.wire.directive import Directive, DirectiveError
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.directives import NOT_NOW, Change
from paceline_torch._failsafe import guarded
from paceline_torch._measure.groups import collectives_begun
from paceline_torch._measure.waits import Waits
from paceline_torch._plugins.pipeline import schedules
from paceline_torch._plugins.pipeline.layout import Layout, group_of, stages_share_weights
from paceline_torch._plugins.pipeline.link import Carrier, Link
from paceline_torch._plugins.pipeline.memory import ActivationBudget
from paceline_torch._plugins.pipeline.sampling import Sample
from paceline_torch._plugins.pipeline.telemetry import StageTrace
from paceline_torch._plugins.pipeline.tracing import Trace
from paceline_torch._plugins.pipeline.transfers import Transfers

log = logging.getLogger("paceline")

_FIRST_SAMPLES = 2
_SAMPLE_EVERY_STEPS, _SAMPLE_EVERY_PLANNED_STEPS = 64, 16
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
        self._own_plan = self._planned(layout.own_order, {})
        self._plan = self._own_plan
        self._steps = 0
        self._is_sample_due = False
        self.cannot_replan = ""
        """Once there is a reason, it stays. What a job does now and then may miss a sample."""
        self.traced: StageTrace | None = None
        """The last step."""

    @contextmanager
    def step(self, schedule: Any, waits: Waits | None) -> Iterator[None]:
        """The plan in force runs even once Paceline is off, since the other ranks keep to it."""
        with ExitStack() as stack:
            trace = self._begin(schedule, waits, stack)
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
    def _begin(self, schedule: Any, waits: Waits | None, stack: ExitStack) -> Trace:
        layout, sample = self._layout, None
        is_planned = self._plan.order != layout.own_order
        period = _SAMPLE_EVERY_PLANNED_STEPS if is_planned else _SAMPLE_EVERY_STEPS
        is_decisive = self._is_sample_due or self._steps < _FIRST_SAMPLES
        if is_decisive or self._steps % period == 0:
            sample = Sample(schedules.stages_of(schedule), layout.device, may_wait=is_decisive)
        self._steps += 1

        trace = Trace(layout.device, waits)
        collectives = collectives_begun(group_of(schedule))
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
        self._is_sample_due = False
        reason = _SHARED_WEIGHTS if stages_share_weights(schedule) else sample.order_dependence
        self.cannot_replan = self.cannot_replan or reason
        if self._plan.order == self._layout.own_order:
            # 1F1B's loop frees what it has sent. torch's runtime keeps it all to the step's end.
            sent = sum(traffic.sent_bytes for traffic in trace.traffic.values())
            retained = 0 if schedules.loaded_order(schedule) else sent
            self._budget.measured(sample.activation_bytes, retained)

    def check(self, directive: Directive) -> None:
        layout = self._layout
        if (order := directive.pipeline_order) is not None:
            if self.cannot_replan:
                raise DirectiveError(f"unfit: {self.cannot_replan}")
            validate(layout.shape, order)
            self._budget.check(order[layout.index])
        rank = layout.ranks[layout.index]
        if rank in directive.delegated_links and layout.index not in layout.neighbours:
            raise DirectiveError(f"malformed: rank {rank} has no link to a later stage")

    def prepare(self, directive: Directive, ballot: Ballot, step: Callable[[], int]) -> Change:
        """`step` gives the number of the step that is about to begin."""
        carriers = {link: link.prepare(directive, ballot) for link in self._links}
        plan = self._planned(directive.pipeline_order or self._layout.own_order, carriers)
        own = plan.order == self._layout.own_order
        # The job may have changed since the last sample, as when a later phase turns dropout on.
        needs_sample = not own and self._plan.order == self._layout.own_order
        self._is_sample_due = needs_sample

        def objection() -> str:
            if not own and self.cannot_replan:
                return f"unfit: {self.cannot_replan}"
            return NOT_NOW if self._is_sample_due else ""

        def apply() -> None:
            is_news = plan.order != self._plan.order or any(
                carrier != link.carrier for link, carrier in carriers.items()
            )
            self._plan = plan
            for link, carrier in carriers.items():
                link.switch(carrier)
            if not own:
                self._budget.note_use(plan.order[self._layout.index])
            if is_news:
                whose = "the job's own" if own else "a new"
                log.warning("Paceline is switching to %s plan at step %d.", whose, step())

        def discard() -> None:
            for link, carrier in carriers.items():
                link.discard(carrier)

        return Change(apply, discard, objection, steps_of_notice=1 if needs_sample else 0)

    def withdraw_plan(self) -> None:
        """All ranks must do so between the same two steps."""
        self._plan = self._own_plan
        for link in self._links:
            link.switch(Carrier())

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
