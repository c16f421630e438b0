"""Runs one stage's operations in a given order, and times them."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from time import perf_counter

from paceline.pipeline import Operation, numbered
from paceline_torch._adapter import StageOperations
from paceline_torch._transport import Transport


@dataclass
class Trace:
    """One step on this host's clock, in seconds. Lists go by microbatch."""

    ready_at: float = 0.0
    busy: dict[Operation, float] = field(default_factory=lambda: dict.fromkeys(Operation, 0.0))
    waited: float = 0.0
    peak_activations: int = 0
    activation_arrived: list[float] = field(default_factory=list)
    activation_sent: list[float] = field(default_factory=list)
    gradient_arrived: list[float] = field(default_factory=list)
    gradient_sent: list[float] = field(default_factory=list)


class Executor:
    def __init__(self, upstream: Transport | None, downstream: Transport | None) -> None:
        self._upstream, self._downstream = upstream, downstream

    def run(self, stage: StageOperations, order: str) -> Trace:
        upstream, downstream = self._upstream, self._downstream
        microbatches = range(order.count(Operation.FORWARD))
        trace = Trace(ready_at=perf_counter())
        activations = [
            upstream.expect(stage.activation_buffers(m)) for m in microbatches if upstream
        ]
        gradients = [
            downstream.expect(stage.gradient_buffers(m)) for m in microbatches if downstream
        ]

        if upstream:
            # The next step's first activation is ready while this stage is still finishing.
            upstream.anticipate(stage.activation_buffers(0))

        def await_arrival(transfer: Future[float]) -> float:
            started = perf_counter()
            arrived = transfer.result()
            trace.waited += perf_counter() - started
            return arrived

        def forward(microbatch: int) -> None:
            if upstream:
                trace.activation_arrived.append(await_arrival(activations[microbatch]))
            outputs = stage.forward(microbatch)
            if downstream:
                trace.activation_sent.append(perf_counter())
                downstream.send(outputs)

        def backward(microbatch: int) -> None:
            if downstream:
                trace.gradient_arrived.append(await_arrival(gradients[microbatch]))
                downstream.settle()  # no wait: the gradient proves that the activation arrived
            input_gradients = stage.backward(microbatch)
            if upstream:
                trace.gradient_sent.append(perf_counter())
                upstream.send(input_gradients)

        run = {
            Operation.FORWARD: forward,
            Operation.BACKWARD: backward,
            Operation.WEIGHT: stage.weight,
        }
        for operation, microbatch in numbered(order):
            started, waited_before = perf_counter(), trace.waited
            run[operation](microbatch)
            trace.busy[operation] += perf_counter() - started - (trace.waited - waited_before)
            trace.peak_activations = max(trace.peak_activations, stage.activations_held)

        if upstream:
            for _ in microbatches:
                upstream.settle()
        return trace
