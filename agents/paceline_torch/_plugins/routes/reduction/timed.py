"""The route on which a group's all-reduces are timed. Its subclasses sum them in the network."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist
from torch.futures import Future

from paceline.wire.directive import Reduction
from paceline_torch._c10d import interrupt_gloo
from paceline_torch._measure import ddp
from paceline_torch._measure.groups import Group
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._plugins.routes import futures
from paceline_torch._plugins.routes.calls import Call, unboxed
from paceline_torch._plugins.routes.reduction.fixed_point import FLOATS
from paceline_torch._plugins.routes.reduction.gradients import sole_ddp_model
from paceline_torch._plugins.routes.reduction.telemetry import BucketTrace, ReductionTrace
from paceline_torch._plugins.routes.route import Route

_LATENCY_SAMPLES = 4
_MOST_BUCKETS = 2**14
"""Of one step. A long evaluation makes no steps, and would pile them up."""
_ALL_REDUCES = "allreduce_", "allreduce_coalesced_"


@dataclass
class Options:
    """What a script has set with `adapt_reduction()`."""

    bits: int = 32
    allows_collnet: bool = True


options = Options()


class Timed(Route):
    """A bucket is one of DDP's, or, in any other job, one all-reduce of floating-point values."""

    uses_python_threads = True

    def __init__(
        self,
        group: Group,
        device: torch.device,
        nodes: int,
        reduction: Reduction | None = None,
        values_a_step: int = 0,
    ) -> None:
        """Without `values_a_step` it cannot tell when a trial of the ring is due, and runs none."""
        super().__init__(group, device)
        self._nodes, self._reduction = nodes, reduction
        self._values, self._values_a_step = 0, values_a_step
        self._latency_ms: float | None = None
        model = sole_ddp_model()
        self._model = ref(model) if model and model.process_group is group.own else None
        self._models_seen = ddp.models_seen
        self._trace: ReductionTrace | None = None
        self._bucket: BucketTrace | None = None
        """That of the call which is being begun, if it is one."""
        self._under_way: list[Future[Any]] = []

    @property
    def why_lost(self) -> str | None:
        """None unless the ring stands in for good."""
        return None

    def takes(self, call: Call) -> bool:
        """Picks the way from what all ranks know alike, also those that have joined."""
        self._bucket = None
        if not self._is_bucket(call):
            return False
        tensors, is_trial = call["tensors"], self._is_trial_due()
        values = sum(tensor.numel() for tensor in tensors)
        size_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        fits = all(tensor.dtype in FLOATS and not tensor.is_sparse for tensor in tensors)
        self._values += values
        self._bucket = BucketTrace(values, size_bytes, fits, TimingEvent(self.device))
        self._trace = self._trace or self._new_trace(is_trial)
        if len(self._trace.buckets) < _MOST_BUCKETS:
            self._trace.buckets.append(self._bucket)
        return fits and not is_trial and self._can_sum(call)

    def begin_on_own(self, call: Call) -> Any:
        return self._followed(call.begin())

    def start(self) -> None:
        """Measures the ring's latency, while its links are idle."""
        value, times_s = torch.zeros(1, device=self.device), []
        for _ in range(_LATENCY_SAMPLES):
            began = time.perf_counter()
            dist.all_reduce(value, group=self.group.own)
            value.item()
            times_s.append(time.perf_counter() - began)
        self._latency_ms = round(1000 * min(times_s), 3)

    def take_trace(self) -> ReductionTrace | None:
        trace, self._trace = self._trace, None
        return trace

    def interrupt(self) -> None:
        if not all(future.done() for future in self._under_way):
            # gloo's thread would call `_finish`, which aborts an interpreter that is shutting down.
            interrupt_gloo(self.group.own._get_backend(self.device))
            deadline = time.monotonic() + futures.INTERRUPT_S
            while time.monotonic() < deadline and not all(f.done() for f in self._under_way):
                time.sleep(0.01)

    def close(self) -> None:
        self._under_way.clear()

    def _can_sum(self, call: Call) -> bool:
        return False

    def _has_its_model(self) -> bool:
        """Whether the DDP model that it was made for is still the only one, and has no hook."""
        model = self._model() if self._model else None
        is_alone = ddp.models_seen == self._models_seen
        return model is not None and is_alone and model not in ddp.hooked_models

    def _is_bucket(self, call: Call) -> bool:
        if call.operator.name not in _ALL_REDUCES:
            return False
        if not all(tensor.is_floating_point() and tensor.numel() for tensor in call["tensors"]):
            return False
        if self._model:
            return call.is_from_ddps_reducer and self._has_its_model()
        return bool(call["tensors"])

    def _is_trial_due(self) -> bool:
        if not (self._reduction and self._values_a_step):
            return False
        return self._reduction.tries_ring(self._values // self._values_a_step)

    def _followed(self, work: Any) -> Any:
        """Has the bucket's end noted, and returns the Work that the job is to get."""
        if not (bucket := self._bucket):
            return work
        if not (begun := unboxed(work)):
            bucket.done = TimingEvent(self.device)
            return work
        if self.device.type == "cuda":  # the callback runs at once, on a stream that waits
            begun.get_future().then(partial(self._finish, bucket))
            return work
        return self._work_ending(bucket, begun.get_future())

    def _work_ending(self, bucket: BucketTrace, summed: Future[Any]) -> Any:
        """A Work that ends only when the bucket's end has been noted."""
        noted = summed.then(partial(self._finish, bucket))
        self._under_way = [each for each in self._under_way if not each.done()]
        self._under_way.append(noted)
        futures.wait_before_reducer(noted)
        return futures.work_of(noted)

    def _finish(self, bucket: BucketTrace, summed: Future[Any]) -> Any:
        tensors = summed.value()
        bucket.done = TimingEvent(self.device)
        return tensors

    def _new_trace(self, is_trial: bool) -> ReductionTrace:
        return ReductionTrace(
            mode=self._reduction.mode if self._reduction else "ring",
            trial=is_trial,
            lost=self.why_lost is not None,
            why_lost=self.why_lost or "",
            nodes=self._nodes,
            ranks=self.group.ranks,
            is_ddp=bool(self._model),
            bits=options.bits,
            latency_ms=self._latency_ms,
        )
