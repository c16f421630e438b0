"""Stands between torch's runtime and its transfers, to time them and to delegate a slow link's."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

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


class Transfers:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._watchers: dict[int, Watcher] = {}
        self._streams: dict[int, SideStream] = {}

    def start(
        self,
        delegates: Mapping[int, DelegatedTransport],
        trace: Trace | None,
        operations: list[Any],
        as_torch_would: Callable[[], list[Any]],
    ) -> list[Any]:
        """A batch holds one microbatch's send, or one's receive; under 1F1B's loop, one of each."""
        sends = [operation for operation in operations if operation.op is dist.isend]
        receives = [operation for operation in operations if operation.op is dist.irecv]
        now = trace and trace.mark()
        if trace and now and sends:
            trace.note_send(sends[0].peer, [send.tensor for send in sends], now)

        group = operations[0].group
        if delegate := delegates.get(operations[0].peer):
            tensors, now = [operation.tensor for operation in operations], TimingEvent(self._device)
            for operation in operations:
                count_transfer(group, operation.peer, sends=bool(sends))
            timeout_s = timeout_of(group, self._device).total_seconds()
            if sends:
                return [_Work(timed_transfer(group, delegate.send(tensors, now, timeout_s)))]
            arrived = delegate.expect(tensors, now, timeout_s)
            works: list[Any] = [_Work(timed_transfer(group, arrived.result))]
        else:
            works = as_torch_would()
            if not (
                now and receives and (watched := self._watch(receives[0].peer, operations, works))
            ):
                return works
            arrived, works = watched
        if trace:
            trace.traffic[receives[0].peer].received.append(Receive(now, arrived))
        return works

    @guarded
    def _watch(
        self, peer: int, operations: list[Any], works: list[Any]
    ) -> tuple[Future[TimingEvent], list[Any]] | None:
        """When a receive arrives, and what the runtime is to wait for.

        The rank is often computing by then, so another thread or stream must read the clock.
        """
        if self._device.type == "cuda":
            if "1" in map(os.environ.get, ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")):
                return None  # then waiting would hold up the host
            if peer not in self._streams:
                self._streams[peer] = SideStream(self._device)
            arrived = Future[TimingEvent]()
            with self._streams[peer].entered(), untimed():
                arrived.set_result(self._await(works))
            return arrived, works

        if peer not in self._watchers:
            self._watchers[peer] = Watcher(f"paceline-link-{peer}")
        pairs = list(zip(operations, works, strict=True))
        # On gloo only one caller may wait for a receive, so the runtime waits for the watcher.
        incoming = [work for operation, work in pairs if operation.op is dist.irecv]
        outgoing = [work for operation, work in pairs if operation.op is dist.isend]
        arrived = self._watchers[peer].submit(lambda: self._await(incoming), operations[0].group)
        return arrived, [*outgoing, _Work(timed_transfer(operations[0].group, arrived.result))]

    def _await(self, works: list[Any]) -> TimingEvent:
        for work in works:
            work.wait()
        return TimingEvent(self._device)
