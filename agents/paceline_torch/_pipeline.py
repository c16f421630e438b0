"""One rank's part in a pipeline whose plan and transports can change between steps."""

import itertools
import logging
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch.distributed as dist

from paceline.pipeline import Order, pairings, plan, validate
from paceline.wire.directive import Directive, DirectiveError
from paceline.wire.records import DirectiveState, Refusal
from paceline_torch import _adapter
from paceline_torch._agreement import Agreement
from paceline_torch._executor import Side, execute
from paceline_torch._layout import BACKENDS, Layout
from paceline_torch._link import Carrier, Link
from paceline_torch._telemetry import StageTrace
from paceline_torch._transports.base import Transport
from paceline_torch._transports.gloo import GlooTransport
from paceline_torch._transports.nccl import NcclTransport, new_link_groups

log = logging.getLogger("paceline")

_PAIRED_BACKENDS = {"nccl"}
# Equal operations and instant links are an easy problem, and every rank solves it at start-up.
_OWN_PLAN_EFFORT = 0.25
# Far from any tag that the user's code is likely to use. All ranks draw from it in step.
_tags = itertools.count(0x7ACE_0000)


class _Course(NamedTuple):
    """All that a directive decides."""

    generation: int
    order: Order
    receives_due: dict[Link, list[int]]
    carriers: dict[Link, Carrier]


class ReplannablePipeline:
    def __init__(self, layout: Layout) -> None:
        """A collective call."""
        self._layout, self.directive = layout, DirectiveState()
        self._own_order = plan(layout.shape, _OWN_PLAN_EFFORT)
        peers = (layout.stage - 1, layout.stage + 1)
        links = [Link(layout, peer) for peer in peers if 0 <= peer < layout.shape.stages]
        # Even links first, or each would wait for the one before it, all along the pipeline.
        self._links = sorted(links, key=lambda link: link.number % 2)
        self._course = _course(layout, self._links, self._own_order)

        backend = BACKENDS[layout.device.type]
        self._groups = (
            new_link_groups(backend, layout.timeout) if backend in _PAIRED_BACKENDS else []
        )

        self._agreement = None
        if layout.directed:
            prepare = partial(_prepare, layout, self._links, self._own_order)
            self._agreement = Agreement(partial(_check, layout), prepare)

    def connect(self) -> None:
        """Open the direct transports afresh. All ranks must do so before the same step."""
        tag = next(_tags)
        for link in self._links:
            link.direct = self._direct_transport(link, tag)

    def run(self, step: int, operations: _adapter.StageOperations) -> StageTrace:
        match self._agreement and self._agreement.next_step(self._layout.timeout.total_seconds()):
            case _Course() as course:
                self._switch(course, step)
            case Refusal() as refusal:
                self.directive = replace(self.directive, refusal=refusal)
                log.warning("Refused a directive (%s). Training goes on.", refusal.reason)

        layout, course = self._layout, self._course
        sides = {
            link.peer_stage - layout.stage: Side(link.transport, course.receives_due[link])
            for link in self._links
        }
        order = course.order[layout.stage]
        trace = execute(operations, order, sides.get(-1), sides.get(1), layout.device)
        onward = (link.delegation for link in self._links if link.number == layout.stage)
        return StageTrace(layout, trace, order, self._own_order[layout.stage], next(onward, "Off"))

    def _switch(self, course: _Course, step: int) -> None:
        self._course = course
        self.directive = DirectiveState(generation=course.generation, since_step=step)
        for link, carrier in course.carriers.items():
            link.switch(carrier)
        whose = "our own" if course.order == self._own_order else "a new"
        log.info("Step %d: switching to %s plan.", step, whose)

    def _direct_transport(self, link: Link, tag: int) -> Transport:
        layout = self._layout
        if not self._groups:
            return GlooTransport(layout.group, link.peer_stage, tag)
        activations, gradients = self._groups[link.number % 2]
        onward = link.number == layout.stage
        inbound, outbound = (gradients, activations) if onward else (activations, gradients)
        return NcclTransport(inbound, outbound, layout.ranks[link.peer_stage], layout.device)


def _course(layout: Layout, links: list[Link], order: Order) -> _Course:
    paired = pairings(layout.shape, order)
    due = {
        link: paired[link.number].upstream
        if link.number == layout.stage
        else paired[link.number].downstream
        for link in links
    }
    return _Course(0, order, due, {})


def _check(layout: Layout, directive: Directive) -> None:
    if directive.reduction:
        raise DirectiveError("unfit: a pipeline's gradients cannot be summed in the network")
    if directive.pipeline_order is not None:
        validate(layout.shape, directive.pipeline_order)
    if unknown := set(directive.delegated_links) - layout.senders:
        raise DirectiveError(f"malformed: rank {min(unknown)} has no link to a later stage")


def _prepare(
    layout: Layout,
    links: list[Link],
    own_order: Order,
    control: dist.ProcessGroup,
    directive: Directive,
) -> _Course:
    course = _course(layout, links, directive.pipeline_order or own_order)
    carriers = {link: link.prepare(directive, control) for link in links}
    return course._replace(generation=directive.generation, carriers=carriers)
