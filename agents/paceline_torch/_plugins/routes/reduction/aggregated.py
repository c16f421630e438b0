"""The route on which DDP's buckets are summed by Paceline's aggregators."""

import logging
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from paceline.wire.directive import MAX_SEATS, Directive, DirectiveError, Reduction
from paceline.wire.frames import Hello
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._background import Background
from paceline_torch._measure.groups import Group
from paceline_torch._measure.timing import SideStream
from paceline_torch._plugins.routes import futures
from paceline_torch._plugins.routes.calls import Call
from paceline_torch._plugins.routes.reduction.aggregation import Aggregation
from paceline_torch._plugins.routes.reduction.client import AggregatorLost, Aggregators
from paceline_torch._plugins.routes.reduction.groups import Groups
from paceline_torch._plugins.routes.reduction.layout import Boundaries, read_boundaries
from paceline_torch._plugins.routes.reduction.telemetry import BucketTrace
from paceline_torch._plugins.routes.reduction.timed import Timed, options
from paceline_torch._transport.interfaces import INTERFACES_ENV, ruled_out_towards

log = logging.getLogger("paceline")


@dataclass
class _Layout:
    """What is known of DDP's buckets since they were last rebuilt."""

    boundaries: Boundaries | None = None
    """None until the next step begins, which it never does on a rank that has joined."""
    is_known_to_all: bool = False

    def agreed_for(self, bucket: torch.Tensor, groups: Groups) -> set[int] | None:
        """The bucket's boundaries, if all ranks know them. All must ask at once."""
        if not self.is_known_to_all:
            self.is_known_to_all = groups.all_say(self.boundaries is not None)
        if self.is_known_to_all and self.boundaries:
            return self.boundaries.get(bucket.numel())
        return None


class Aggregated(Timed):
    def __init__(
        self,
        group: Group,
        device: torch.device,
        nodes: Sequence[Sequence[int]],
        directive: Directive,
        values_a_step: int,
        ballot: Ballot,
    ) -> None:
        """Raises DirectiveError unless the aggregators admit each node's leader."""
        assert directive.reduction, "it is made for one"
        super().__init__(group, device, len(nodes), directive.reduction, values_a_step)
        groups = Groups(nodes, ballot.store("reduction"), group.timeout(device))
        self._aggregation = self._connected(groups, directive.reduction, directive.generation)
        self._worker, self._stream = Background("paceline-reduction"), SideStream(device)
        self._layout = _Layout()

    @property
    def why_lost(self) -> str | None:
        return self._aggregation.why_lost if self._aggregation.lost else None

    def takes(self, call: Call) -> bool:
        if call.operator.name == "broadcast_" and call.is_from_ddps_reducer:
            self._layout = _Layout()  # it broadcasts nothing but a new order of its buckets
        return super().takes(call)

    def begin(self, call: Call) -> Any:
        (gradients,), bucket = call["tensors"], self._bucket
        assert bucket, "it takes only buckets"
        result, timeout = futures.new_result(self.device), self._timeout(call)
        work = self._work_ending(bucket, result)
        task = partial(self._aggregate, self._layout, gradients, bucket, result, timeout)
        self._worker.submit(partial(futures.run_or_fail, task, result))
        return work

    def begin_step(self) -> None:
        model = self._model() if self._model else None
        if model and self._has_its_model() and self._layout.boundaries is None:
            self._layout.boundaries = read_boundaries(model)

    def interrupt(self) -> None:
        self._aggregation.interrupt()
        wait([self._worker.submit(lambda: None)], futures.INTERRUPT_S)
        super().interrupt()

    def close(self) -> None:
        super().close()
        self._aggregation.close()
        self._aggregation.groups.close()
        del self._worker, self._aggregation  # which ends the thread, and frees the host's copy

    def _can_sum(self, call: Call) -> bool:
        return self._model is not None

    def _connected(self, groups: Groups, reduction: Reduction, generation: int) -> Aggregation:
        if groups.nodes > MAX_SEATS:
            raise DirectiveError(f"unfit: aggregators take at most {MAX_SEATS} nodes")
        if groups.seat is None:
            return Aggregation(groups, options.bits, None)
        for endpoint in reduction.aggregators:
            if name := ruled_out_towards(endpoint.address, self.group.backend(self.device)):
                raise DirectiveError(
                    f"unreachable: the way to the aggregator at {endpoint.address} is {name}, "
                    f"which the job has ruled out; {INTERFACES_ENV} picks the interfaces"
                )
        hello = Hello(
            ticket=reduction.ticket, generation=generation, seat=groups.seat, bits=options.bits
        )
        try:
            aggregators = Aggregators(reduction.aggregators, hello, reduction.stall_ms / 1000)
        except AggregatorLost as error:
            raise DirectiveError(f"unreachable: {error}") from None
        return Aggregation(groups, options.bits, aggregators)

    def _aggregate(
        self,
        layout: _Layout,
        gradients: torch.Tensor,
        bucket: BucketTrace,
        result: futures.Result,
        timeout: timedelta,
    ) -> None:
        with torch.inference_mode(), self._stream.after(bucket.ready):
            aggregation = self._aggregation
            aggregation.groups.set_timeout(timeout)
            lost_before = aggregation.lost
            boundaries = layout.agreed_for(gradients, aggregation.groups)
            bucket.redone = not aggregation.sum(gradients, boundaries) and not lost_before
            if aggregation.lost and not lost_before:
                why = aggregation.why_lost or "another rank has lost an aggregator"
                log.warning("Going on with the ring: %s.", why)
            result.set_result([gradients])
