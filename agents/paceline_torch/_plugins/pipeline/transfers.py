"""Stands between torch's runtime and its transfers, to time them and to delegate a slow link's."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import OpType  # type: ignore[attr-defined]
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from paceline_torch._c10d import timeout_of
from paceline_torch._failsafe import guarded
from paceline_torch._measure.collectives import count_transfer, timed_transfer, untimed
from paceline_torch._measure.timing import SideStream, TimingEvent
from paceline_torch._plugins.pipeline.delegation import DelegatedTransport
from paceline_torch._plugins.pipeline.tracing import Receive, Trace
from paceline_torch._plugins.pipeline.watcher import Watcher


class _Work(NamedTuple):
    """All that the runtime asks of a transfer."""

    wait: Callable[[], object]


class _Batch:
    """The P2POps that torch starts together."""

    def __init__(self, operations: list[Any]) -> None:
        self.operations = operations
        self.group = operations[0].group
        self.sends = [operation for operation in operations if operation.op is dist.isend]
        self.receives = [operation for operation in operations if operation.op is dist.irecv]

    def await_collectives(self) -> None:
        """Sending a tensor-parallel output waits for its peers, which is no delay of the link's."""
        for send in self.sends:
            if isinstance(send.tensor, AsyncCollectiveTensor):
                send.tensor.trigger_wait()

    def note(
        self, trace: Trace | None, began: TimingEvent, arrived: Future[TimingEvent] | None
    ) -> None:
        if trace and self.sends:
            trace.note_send(self.sends[0].peer, [send.tensor for send in self.sends], began)
        if trace and self.receives and arrived:
            trace.traffic[self.receives[0].peer].received.append(Receive(began, arrived))


class Transfers:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._watchers: dict[int, Watcher] = {}
        self._streams: dict[int | None, SideStream] = {}
        """One for each NCCL communicator: by peer, or under None for the group's own."""

    def start(
        self,
        delegates: Mapping[int, DelegatedTransport],
        trace: Trace | None,
        operations: list[Any],
        as_torch_would: Callable[[], list[Any]],
    ) -> list[Any]:
        """A batch holds one microbatch's send, or one's receive; under 1F1B's loop, one of each."""
        batch = _Batch(operations)
        batch.await_collectives()
        if delegate := delegates.get(operations[0].peer):
            return self._delegate(batch, delegate, trace)
        now = trace.mark() if trace else None
        works = as_torch_would()
        if not (trace and now):
            return works
        if self._device.type == "cuda":
            self._follow_on_nccl(batch, works, trace, now)
            return works
        return self._follow_on_gloo(batch, works, trace, now) or works

    def _delegate(
        self, batch: _Batch, delegate: DelegatedTransport, trace: Trace | None
    ) -> list[Any]:
        group, now = batch.group, TimingEvent(self._device)
        tensors = [operation.tensor for operation in batch.operations]
        for operation in batch.operations:
            count_transfer(group, operation.peer, sends=bool(batch.sends))
        timeout_s = timeout_of(group, self._device).total_seconds()
        if batch.sends:
            batch.note(trace, now, arrived=None)
            return [_Work(timed_transfer(group, delegate.send(tensors, now, timeout_s)))]
        arrived = delegate.expect(tensors, now, timeout_s)
        batch.note(trace, now, arrived)
        return [_Work(timed_transfer(group, arrived.result))]

    @guarded
    def _follow_on_nccl(
        self, batch: _Batch, works: list[Any], trace: Trace, now: TimingEvent
    ) -> None:
        """A stream of Paceline's own waits for each batch in turn, and so reads the clock.

        A communicator runs one batch at a time. So a batch begins only when the one before has
        ended, and timing it from `now` would blame this link for a wait on another.
        """
        if "1" in map(os.environ.get, ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")):
            return  # then waiting would hold up the host
        # torch gives each pair a communicator only for single transfers, and without `device_id=`.
        is_coalesced = works[0]._get_op_type() == OpType.COALESCED.value
        peer = None if is_coalesced or batch.group.bound_device_id else batch.operations[0].peer
        if peer not in self._streams:
            self._streams[peer] = SideStream(self._device)
        with self._streams[peer].after(now), untimed():
            began, arrived = TimingEvent(self._device), Future[TimingEvent]()
            arrived.set_result(self._await(works))
        batch.note(trace, began, arrived)

    @guarded
    def _follow_on_gloo(
        self, batch: _Batch, works: list[Any], trace: Trace, now: TimingEvent
    ) -> list[Any]:
        """Returns what the runtime is to wait for.

        The rank is often computing when a receive arrives, so another thread reads the clock. Only
        one caller may wait for a receive, so the runtime waits for that thread.
        """
        if not batch.receives:
            batch.note(trace, now, arrived=None)
            return works
        peer = batch.receives[0].peer
        if peer not in self._watchers:
            self._watchers[peer] = Watcher(f"paceline-link-{peer}")
        pairs = list(zip(batch.operations, works, strict=True))
        incoming = [work for operation, work in pairs if operation.op is dist.irecv]
        outgoing = [work for operation, work in pairs if operation.op is dist.isend]
        arrived = self._watchers[peer].submit(lambda: self._await(incoming), batch.group)
        batch.note(trace, now, arrived)
        return [*outgoing, _Work(timed_transfer(batch.group, arrived.result))]

    def _await(self, works: list[Any]) -> TimingEvent:
        for work in works:
            work.wait()
        return TimingEvent(self._device)
