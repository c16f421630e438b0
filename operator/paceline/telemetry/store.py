"""All of one job's recent telemetry, and the view of it that detectors read."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from msgspec import convert

from paceline.telemetry.nccl.operations import Process
from paceline.telemetry.nccl.pod_summer import PodSummer, unpack
from paceline.telemetry.sources.base import Delivery, Host, Source
from paceline.telemetry.sources.heartbeats import Heartbeats, HeartbeatSource
from paceline.telemetry.sources.inspector import InspectorLogs, InspectorSource
from paceline.telemetry.sources.nics import NicSource, NodeAnomalies
from paceline.telemetry.sources.steps import StepSource, Window
from paceline.wire.reports import PodReport, StreamReport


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
    judged: Mapping[Process, int] = field(default_factory=dict)
    """The last step that the pass before had, under the first process of each source."""
    complete: bool = False
    """These are a finished job's whole logs, so no more will come."""
    ever_heard: bool = True
    """False until the first report on the job, as after a restart of the operator."""

    @cached_property
    def hosts(self) -> Mapping[str, Host]:
        """By the host names in the sources' logs."""
        return {r.host.pod: r.host for r in self.heartbeats.latest} | dict(self.inspector.hosts)

    @cached_property
    def ranks(self) -> Mapping[Process, int]:
        """Inspector logs no global rank, but a communicator of all processes has them."""
        logs, latest = self.inspector.logs, self.heartbeats.latest
        everywhere = {self.hosts[p.host] for p in logs} == set(self.inspector.hosts.values())
        ranks = {
            process: stream.rank
            for process, log in logs.items()
            for stream in log.streams
            if everywhere and stream.ranks == len(logs)
        }
        by_pid = {(r.host, r.heartbeat.pid): r.heartbeat.rank for r in latest}
        for process in logs:
            if (rank := by_pid.get((self.hosts[process.host], process.pid))) is not None:
                ranks[process] = rank
        return ranks | {received.process: received.heartbeat.rank for received in latest}

    @cached_property
    def pids(self) -> Mapping[int, int]:
        """By rank."""
        logged = {self.ranks[p]: p.pid for p in self.inspector.logs if p in self.ranks}
        stepped = (r.heartbeat for r in self.heartbeats.latest if r.process in self.heartbeats.logs)
        return logged | {heartbeat.rank: heartbeat.pid for heartbeat in stepped}


class TelemetryStore:
    def __init__(self) -> None:
        self.steps = StepSource()
        self._heartbeats, self._inspector = HeartbeatSource(), InspectorSource()
        self._nics = NicSource()
        self._sources: list[Source[object]] = [self._heartbeats, self._inspector, self._nics]
        self._summers = defaultdict[str, PodSummer](PodSummer)
        self._heard: dict[str, datetime] = {}
        """These two are by pod."""
        self._judged: dict[Process, int] = {}

    @property
    def step_ms(self) -> tuple[float, ...]:
        return self.steps.step_ms or self._heartbeats.step_ms

    def summed(self, delivery: Delivery) -> tuple[Delivery, int]:
        """Does for the first release's agent what a later one does on its node.

        Also returns how many items were dropped.
        """
        report = delivery.report
        if not report.operations:
            return delivery, 0
        operations, dropped = unpack(report.operations)
        sums = self._summers[delivery.host.pod].add(operations)
        return delivery._replace(report=replace(report, operations=(), sums=tuple(sums))), dropped

    def add(self, delivery: Delivery) -> int:
        """All but its step records. Returns how many items were dropped."""
        if delivery.report.pulses or delivery.report.sums:
            self._heard[delivery.host.pod] = delivery.at
        return sum([source.add(delivery) for source in self._sources])

    def view(self, pods: int, now: datetime) -> Telemetry:
        """For one pass. The next one is told how far this one has got."""
        heartbeats = self._heartbeats.view(now)
        telemetry = Telemetry(
            pods=pods,
            window=None if heartbeats.are_unmatched else self.steps.view(now),
            heartbeats=heartbeats,
            inspector=self._inspector.view(now),
            nics=self._nics.view(now),
            last_heard=self._last_heard(heartbeats, pods),
            judged=self._judged,
            ever_heard=bool(self._heard or self.steps.hosts),
        )
        self._judged = {}
        if logs := telemetry.heartbeats.logs:
            self._judged[min(logs)] = logs[min(logs)].last_step
        if logs := telemetry.inspector.logs:  # its dumps bring many steps, to some nodes first
            self._judged[min(logs)] = min(log.last_step for log in logs.values())
        return telemetry

    def _last_heard(self, heartbeats: Heartbeats, pods: int) -> datetime | None:
        latest = heartbeats.latest
        if heartbeats.are_unmatched:
            return None
        if latest and len(latest) == latest[0].heartbeat.world_size:
            # A pod whose ranks have left the job's group is not waited for.
            heard = [self._heard.get(pod) for pod in {received.host.pod for received in latest}]
            return min(filter(None, heard), default=None)
        return min(self._heard.values()) if len(self._heard) >= max(1, pods) else None

    def dump(self) -> dict[str, Any]:
        fields = {name: part for source in self._sources for name, part in source.dump().items()}
        return fields | {"heard": dict(self._heard), "judged": list(self._judged.items())}

    def load(self, fields: dict[str, Any]) -> None:
        self._heard = convert(fields["heard"], dict[str, datetime])
        self._judged = dict(convert(fields["judged"], list[tuple[Process, int]]))
        for source in self._sources:
            source.load(fields)
        hosts = convert(fields["hosts"], dict[str, Host])
        unsummed = defaultdict(list)
        for part in convert(fields["operations"], list[StreamReport]):  # of the first release
            name = part.stream[0]
            stream = name.removeprefix(f"{hosts[name].pod}/"), *part.stream[1:]
            unsummed[hosts[name]].append(replace(part, stream=stream))
        for host, parts in unsummed.items():
            report = PodReport(pod_uid="", operations=tuple(parts))
            self._inspector.add(self.summed(Delivery(report, (), host, self._heard[host.pod]))[0])
