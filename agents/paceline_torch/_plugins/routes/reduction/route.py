"""The route on which DDP's buckets are timed, and summed in the network if a directive says so."""

import logging
import time
from collections.abc import Collection, Sequence
from concurrent import futures
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from paceline.wire.directive import MAX_SEATS, Directive, DirectiveError, Reduction
from paceline.wire.frames import Hello
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._background import Background
from paceline_torch._c10d import interrupt_gloo, is_destroyed
from paceline_torch._measure.groups import Group
from paceline_torch._measure.timing import SideStream, TimingEvent
from paceline_torch._plugins.routes.reduction.aggregation import Aggregation
from paceline_torch._plugins.routes.reduction.client import AggregatorLost, Aggregators
from paceline_torch._plugins.routes.reduction.fixed_point import FLOATS
from paceline_torch._plugins.routes.reduction.groups import Groups
from paceline_torch._plugins.routes.reduction.layout import Boundaries, read_boundaries
from paceline_torch._plugins.routes.reduction.telemetry import BucketTrace, ReductionTrace
from paceline_torch._plugins.routes.route import INTERRUPT_S, FutureWork, Route, failing
from paceline_torch._transport.interfaces import INTERFACES_ENV, ruled_out_towards

log = logging.getLogger("paceline")

_LATENCY_SAMPLES = 4


def check_reduction(reduction: Reduction, values: int) -> None:
    if not values:
        raise DirectiveError("unfit: the job is not one DDP model over all ranks")
    if reduction.mode == "collnet" and is_destroyed(Reducing.collnet):
        raise DirectiveError("unfit: NCCL has not been seen to run CollNet in this job")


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


class Reducing(Route):
    bits: ClassVar[int] = 32
    collnet: ClassVar[dist.ProcessGroup | None] = None

    def __init__(
        self,
        group: Group,
        nodes: Sequence[Sequence[int]],
        device: torch.device,
        values_a_step: int,
        directive: Directive,
        ballot: Ballot,
    ) -> None:
        """All ranks connect at once. Raises DirectiveError unless each leader is admitted."""
        super().__init__(group, device)
        self._nodes, self._reduction = len(nodes), directive.reduction
        self._values, self._values_a_step = 0, max(1, values_a_step)
        self._latency_ms: float | None = None
        self._aggregation = None
        if directive.reduction and directive.reduction.mode == "aggregator":
            groups = Groups(nodes, ballot.store("reduction"), group.timeout(device))
            self._aggregation = self._connected(groups, directive.reduction, directive.generation)
            self._worker, self._stream = Background("paceline-reduction"), SideStream(device)
        self._trace: ReductionTrace | None = None
        self._layout = _Layout()
        self._under_way: list[Future[torch.Tensor]] = []

    def all_reduce(self, tensor: torch.Tensor, options: Any) -> Any:
        """Picks the way from what all ranks know alike, also those that have joined."""
        reduction, count = self._reduction, tensor.numel()
        is_trial = bool(reduction and reduction.tries_ring(self._values // self._values_a_step))
        self._values += count
        fits = tensor.dtype in FLOATS and not tensor.is_sparse
        bucket = BucketTrace(count, count * tensor.element_size(), fits, TimingEvent(self.device))
        self._trace = trace = self._trace or self._new_trace(is_trial)
        trace.buckets.append(bucket)

        if not reduction or is_trial or not fits:
            future = super().all_reduce(tensor, options).get_future()
        elif aggregation := self._aggregation:
            future = Future(devices=[self.device] if tensor.is_cuda else [])
            timeout = self._timeout(options)
            task = partial(
                self._aggregate, aggregation, self._layout, tensor, bucket, future, timeout
            )
            self._diverted("all_reduce", partial(self._worker.submit, task))
        else:
            assert self.collnet, "every rank has checked the directive"
            self.collnet._get_backend(self.device)._set_default_timeout(self._timeout(options))
            begin = partial(self.collnet.allreduce, [tensor], options)
            future = self._diverted("all_reduce", begin).get_future()
        work = FutureWork(future.then(partial(self._finish, bucket)), self.group, "all_reduce")
        self._under_way = [each for each in self._under_way if not each.done()]
        self._under_way.append(work.get_future())
        return work

    @classmethod
    def forget_destroyed_collnet(cls) -> None:
        """torch shuts that group down with the job's, and it would keep the job's store alive."""
        if is_destroyed(cls.collnet):
            cls.collnet = None

    def take_trace(self) -> ReductionTrace | None:
        trace, self._trace = self._trace, None
        return trace

    def start(self) -> None:
        """Measures the ring's latency, while its links are idle."""
        value, times_s = torch.zeros(1, device=self.device), []
        for _ in range(_LATENCY_SAMPLES):
            began = time.perf_counter()
            dist.all_reduce(value, group=self.group.own)
            value.item()
            times_s.append(time.perf_counter() - began)
        self._latency_ms = round(1000 * min(times_s), 3)

    def begin_step(self, ddp_models: Collection[DistributedDataParallel]) -> None:
        if self._aggregation and self._layout.boundaries is None and len(ddp_models) == 1:
            self._layout.boundaries = read_boundaries(*ddp_models)

    def note_new_buckets(self) -> None:
        self._layout = _Layout()

    def interrupt(self) -> None:
        if self._aggregation:
            self._aggregation.interrupt()
            futures.wait([self._worker.submit(lambda: None)], INTERRUPT_S)
        if not all(future.done() for future in self._under_way):
            # gloo's thread would call `_finish`, which aborts an interpreter that is shutting down.
            interrupt_gloo(self.group.own._get_backend(self.device))
            deadline = time.monotonic() + INTERRUPT_S
            while time.monotonic() < deadline and not all(f.done() for f in self._under_way):
                time.sleep(0.01)

    def close(self) -> None:
        self._under_way.clear()
        if self._aggregation:
            self._aggregation.close()
            self._aggregation.groups.close()
            self._aggregation = None
            del self._worker  # which ends its thread

    def _connected(self, groups: Groups, reduction: Reduction, generation: int) -> Aggregation:
        if groups.nodes > MAX_SEATS:
            raise DirectiveError(f"unfit: aggregators take at most {MAX_SEATS} nodes")
        if groups.seat is None:
            return Aggregation(groups, self.bits, None)
        for endpoint in reduction.aggregators:
            if name := ruled_out_towards(endpoint.address, self.group.backend(self.device)):
                raise DirectiveError(
                    f"unreachable: the way to the aggregator at {endpoint.address} is {name}, "
                    f"which the job has ruled out; {INTERFACES_ENV} picks the interfaces"
                )
        hello = Hello(
            ticket=reduction.ticket, generation=generation, seat=groups.seat, bits=self.bits
        )
        try:
            aggregators = Aggregators(reduction.aggregators, hello, reduction.stall_ms / 1000)
        except AggregatorLost as error:
            raise DirectiveError(f"unreachable: {error}") from None
        return Aggregation(groups, self.bits, aggregators)

    def _new_trace(self, is_trial: bool) -> ReductionTrace:
        aggregation = self._aggregation
        return ReductionTrace(
            mode=self._reduction.mode if self._reduction else "ring",
            trial=is_trial,
            lost=bool(aggregation and aggregation.lost),
            why_lost=aggregation.why_lost if aggregation else "",
            nodes=self._nodes,
            bits=self.bits,
            has_collnet=bool(self.collnet),
            latency_ms=self._latency_ms,
        )

    def _aggregate(
        self,
        aggregation: Aggregation,
        layout: _Layout,
        gradients: torch.Tensor,
        bucket: BucketTrace,
        future: Future[torch.Tensor],
        timeout: timedelta,
    ) -> None:
        with failing(future), torch.inference_mode(), self._stream.after(bucket.ready):
            aggregation.groups.set_timeout(timeout)
            lost_before = aggregation.lost
            boundaries = layout.agreed_for(gradients, aggregation.groups)
            bucket.redone = not aggregation.sum(gradients, boundaries) and not lost_before
            if aggregation.lost and not lost_before:
                why = aggregation.why_lost or "another rank has lost an aggregator"
                log.warning("Going on with the ring: %s.", why)
            future.set_result(gradients)

    def _finish(self, bucket: BucketTrace, done: Future[torch.Tensor]) -> torch.Tensor:
        result = done.value()
        bucket.done = TimingEvent(self.device)
        return result[0] if isinstance(result, list) else result  # a collective's holds a list
