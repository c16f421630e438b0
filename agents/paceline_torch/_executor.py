"""Runs one stage's operations in a given order, and marks the time of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from paceline.pipeline import Operation, numbered
from paceline_torch._adapter import StageOperations
from paceline_torch._marks import Mark
from paceline_torch._transports.base import Arrival, Tensors, Transport


class Side(NamedTuple):
    transport: Transport
    receives_due: Sequence[int]
    """If it is paired: before each send, how many receives must be posted, and no more."""


@dataclass
class Traffic:
    """Over one link, by microbatch."""

    sent: list[Mark] = field(default_factory=list)
    arrived: list[Mark] = field(default_factory=list)


@dataclass
class Trace:
    ready: Mark
    operations: list[tuple[Operation, Mark, Mark]] = field(default_factory=list)
    """Each from having its input to its end."""
    peak_activations: int = 0
    upstream: Traffic | None = None
    downstream: Traffic | None = None


def execute(
    stage: StageOperations,
    order: str,
    upstream_side: Side | None,
    downstream_side: Side | None,
    device: torch.device,
) -> Trace:
    trace, microbatches = Trace(Mark(device)), order.count(Operation.FORWARD)
    upstream = downstream = None
    if upstream_side:
        upstream = _Port(upstream_side, stage.activation_buffers, microbatches, trace.ready)
        trace.upstream = upstream.traffic
        # The next step's first activation is ready while this stage is still finishing.
        upstream.transport.anticipate(stage.activation_buffers(0))
    if downstream_side:
        downstream = _Port(downstream_side, stage.gradient_buffers, microbatches, trace.ready)
        trace.downstream = downstream.traffic

    duties: dict[Operation, tuple[_Port | None, Callable[[int], Tensors | None], _Port | None]] = {
        Operation.FORWARD: (upstream, stage.forward, downstream),
        Operation.BACKWARD: (downstream, stage.backward, upstream),
        Operation.WEIGHT: (None, stage.weight, None),
    }
    for operation, microbatch in numbered(order):
        source, compute, destination = duties[operation]
        if source:
            source.receive()
            if source is downstream:
                source.transport.settle()  # no wait: the gradient proves that the activation came
        began = Mark(device)
        results = compute(microbatch)
        ended = Mark(device)
        if destination:
            destination.send(results or (), ended)
        del results  # or it would be one activation more
        trace.operations.append((operation, began, ended))
        trace.peak_activations = max(trace.peak_activations, stage.activations_held)

    if upstream:
        for _ in range(microbatches):
            upstream.transport.settle()
    return trace


class _Port:
    """One link for one step. It posts each receive as early as the transport allows."""

    def __init__(
        self, side: Side, buffers: Callable[[int], Tensors], microbatches: int, ready: Mark
    ) -> None:
        self.transport, self.traffic = side.transport, Traffic()
        self._due = iter(side.receives_due if side.transport.paired else ())
        self._buffers, self._microbatches, self._ready = buffers, microbatches, ready
        self._expected: list[Arrival] = []
        self._post_receives()

    def receive(self) -> None:
        arrival = self._expected[len(self.traffic.arrived)]
        self.traffic.arrived.append(arrival())

    def send(self, tensors: Tensors, ready_at: Mark) -> None:
        self.traffic.sent.append(ready_at)
        self.transport.send(tensors, ready_at)
        self._post_receives()

    def _post_receives(self) -> None:
        for microbatch in range(len(self._expected), next(self._due, self._microbatches)):
            self._expected.append(self.transport.expect(self._buffers(microbatch), self._ready))
