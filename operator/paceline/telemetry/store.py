"""All of one job's recent telemetry, and the view of it that detectors read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import convert

from paceline.telemetry.nccl.attempts import split_attempts
from paceline.telemetry.nccl.operations import Operations, Process, Rows, Stream, merge
from paceline.telemetry.sources.base import Delivery, Host, Source
from paceline.telemetry.sources.heartbeats import Heartbeats, HeartbeatSource, Received
from paceline.telemetry.sources.inspector import InspectorLogs, InspectorSource
from paceline.telemetry.sources.nics import NicSource, NodeAnomalies
from paceline.telemetry.sources.steps import StepSource, Window


@dataclass(frozen=True, kw_only=True)
class Telemetry:
    pods: int
    window: Window | None = None
    """The library's step records. None while any rank's are missing."""
    heartbeats: Heartbeats = field(default_factory=Heartbeats)
    inspector: InspectorLogs = field(default_factory=InspectorLogs)
    nics: Mapping[Host, NodeAnomalies] = field(default_factory=dict)
    """For the pods whose agents are reporting."""
    last_heard: datetime | None = None
    """The last heartbeat or operation of the quietest pod. None if one has sent none."""
    complete: bool = False
    """These are a finished job's whole logs, so no more will come."""

    @cached_property
    def operations(self) -> Operations:
        """Those logged; or, with none, each step's gradient sync as one operation."""
        stepped = (r for r in self.heartbeats.latest if r.heartbeat.rank in self.heartbeats.steps)
        return merge([self.inspector.operations]) or dict(map(self._gradient_syncs, stepped))

    @cached_property
    def hosts(self) -> Mapping[str, Host]:
        """By the host names in `operations`."""
        return {r.host.pod: r.host for r in self.heartbeats.latest} | dict(self.inspector.hosts)

    @cached_property
    def ranks(self) -> Mapping[Process, int]:
        """Inspector logs no global rank, but a communicator of all processes has them."""
        ranks: dict[Process, int] = {}
        logging_pods = set(self.inspector.hosts.values())
        for attempt in split_attempts(self.inspector.operations):
            if {self.hosts[stream.host] for stream in attempt} == logging_pods:
                world = len({stream.process for stream in attempt})
                ranks |= {s.process: s.rank for s in attempt if s.ranks == world}
        by_pid = {(r.host.pod, r.heartbeat.pid): r.heartbeat.rank for r in self.heartbeats.latest}
        for process in {stream.process for stream in self.operations}:
            if (rank := by_pid.get((self.hosts[process.host].pod, process.pid))) is not None:
                ranks[process] = rank
        return ranks

    def _gradient_syncs(self, received: Received) -> tuple[Stream, Rows]:
        heartbeat = received.heartbeat
        place = "world", "observed", heartbeat.rank, heartbeat.world_size, self.pods
        done, step_ms, sync_ms = self.heartbeats.steps[heartbeat.rank].columns()
        numbers, step_us, sync_us = done - 1, 1000 * step_ms, 1000 * sync_ms
        ended = 1 + np.cumsum(step_us * np.diff(numbers, prepend=numbers[0] - 1))
        table = np.array([numbers, numbers, 0 * numbers, sync_us, ended, ended]).astype(np.int64)
        return Stream(received.host.pod, heartbeat.pid, *place, "Gradient sync"), Rows(table)


class TelemetryStore:
    def __init__(self) -> None:
        self.steps = StepSource()
        self._heartbeats, self._inspector = HeartbeatSource(), InspectorSource()
        self._nics = NicSource()
        self._sources: list[Source[object]] = [self._heartbeats, self._inspector, self._nics]
        self._heard: dict[str, datetime] = {}
        """By pod."""

    @property
    def step_ms(self) -> tuple[float, ...]:
        return self.steps.step_ms or self._heartbeats.step_ms

    def add(self, delivery: Delivery) -> int:
        """All but its step records. Returns how many items were dropped."""
        if delivery.report.pulses or delivery.report.operations:
            self._heard[delivery.host.pod] = delivery.at
        return sum([source.add(delivery) for source in self._sources])

    def view(self, pods: int, now: datetime) -> Telemetry:
        heard = self._heard.values()
        return Telemetry(
            pods=pods,
            window=self.steps.view(now),
            heartbeats=self._heartbeats.view(now),
            inspector=self._inspector.view(now),
            nics=self._nics.view(now),
            last_heard=min(heard) if len(heard) >= max(1, pods) else None,
        )

    def mark_seen(self) -> None:
        self._heartbeats.mark_seen()
        self._inspector.mark_seen()

    def dump(self) -> dict[str, Any]:
        fields = {name: part for source in self._sources for name, part in source.dump().items()}
        return fields | {"heard": dict(self._heard)}

    def load(self, fields: dict[str, Any]) -> None:
        self._heard = convert(fields["heard"], dict[str, datetime])
        for source in self._sources:
            source.load(fields)
