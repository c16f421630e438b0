"""The recent telemetry of a job that is only watched: Inspector's operations, and heartbeats."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Self

import numpy as np

from paceline.telemetry.codec import pack
from paceline.telemetry.nccl.operations import Operations, Process, Rows, Stream, merge
from paceline.telemetry.sources.heartbeats import StepLog
from paceline.telemetry.sources.inspector import RecentOperations
from paceline.telemetry.sources.nics import AnomalyLog, NodeAnomalies
from paceline.telemetry.sources.steps import Host
from paceline.wire.records import Heartbeat
from paceline.wire.reports import NicAnomaly, PodReport, StreamReport

_MAX_PROCESSES_A_POD = 64
_AGENT_SILENCE = timedelta(seconds=10)


@dataclass(slots=True)
class Heard:
    """A rank's latest heartbeat."""

    heartbeat: Heartbeat
    host: Host
    at: datetime


@dataclass(frozen=True, kw_only=True)
class GangWindow:
    arrived: Operations
    """From Inspector. Some may be out of order, or there twice."""
    new_operations: Mapping[Stream, int]
    """How many of them have come since the last window."""
    steps: Mapping[int, StepLog]
    """By rank, for those that have ended a step."""
    new_steps: int
    """How many rank 0 has done since the last window."""
    pods: int
    hosts: Mapping[str, Host]
    """For each name that stands for a host in the operations."""
    heartbeats: tuple[Heard, ...]
    last_heard: datetime | None
    """From the pod that has been silent longest. None if one has never been heard."""
    watched_pods: frozenset[str]
    """Those whose agents are reporting, so that their silence is their own."""
    anomalies: Mapping[str, NodeAnomalies]
    """By node."""

    @cached_property
    def step_ms(self) -> tuple[float, ...]:
        return self.steps.get(0, StepLog()).step_ms

    @cached_property
    def operations(self) -> Operations:
        """Those logged; or, with none, each step's gradient sync as one operation."""
        stepped = (heard for heard in self.heartbeats if heard.heartbeat.rank in self.steps)
        return merge([self.arrived]) or dict(map(self._gradient_syncs, stepped))

    @cached_property
    def ranks(self) -> Mapping[Process, int]:
        ranks = _ranks_in_world(self.arrived)
        by_pid = {
            (heard.host.pod, heard.heartbeat.pid): heard.heartbeat.rank for heard in self.heartbeats
        }
        for process in {stream.process for stream in self.operations}:
            if (rank := by_pid.get((self.hosts[process.host].pod, process.pid))) is not None:
                ranks[process] = rank
        return ranks

    def _gradient_syncs(self, heard: Heard) -> tuple[Stream, Rows]:
        heartbeat = heard.heartbeat
        place = "world", "observed", heartbeat.rank, heartbeat.world_size, self.pods
        done, step_ms, sync_ms = self.steps[heartbeat.rank].columns()
        numbers, step_us, sync_us = done - 1, 1000 * step_ms, 1000 * sync_ms
        ended = 1 + np.cumsum(step_us * np.diff(numbers, prepend=numbers[0] - 1))
        table = np.array([numbers, numbers, 0 * numbers, sync_us, ended, ended]).astype(np.int64)
        return Stream(heard.host.pod, heartbeat.pid, *place, "Gradient sync"), Rows(table)


@dataclass(frozen=True, kw_only=True)
class GangSnapshot:
    """All that a history holds, in a form that can be stored."""

    operations: tuple[StreamReport, ...]
    new_operations: tuple[tuple[Stream, int], ...] = ()
    hosts: dict[str, Host]
    heartbeats: tuple[Heard, ...]
    steps: tuple[tuple[int, tuple[float, ...]], ...]
    new_steps: int = 0
    heard: dict[str, datetime]
    anomalies: tuple[tuple[Host, AnomalyLog], ...]


class GangHistory:
    def __init__(self) -> None:
        self._operations: defaultdict[str, dict[Process, RecentOperations]] = defaultdict(dict)
        """By pod."""
        self._hosts: dict[str, Host] = {}
        self._shape: tuple[str, int] | None = None
        self._heartbeats: dict[int, Heard] = {}
        self._steps: defaultdict[int, StepLog] = defaultdict(StepLog)
        self._ranks_on, self._new_steps = Counter[str](), 0
        self._heard: dict[str, datetime] = {}
        self._anomalies: defaultdict[Host, AnomalyLog] = defaultdict(AnomalyLog)

    def add(
        self, report: PodReport, anomalies: Sequence[NicAnomaly], host: Host, now: datetime
    ) -> int:
        """Returns how many of its parts were unsound, or over a limit."""
        self._anomalies[host].add(anomalies, now)
        if report.pulses or report.operations:
            self._heard[host.pod] = now
        dropped = self._add_heartbeats(report.pulses, host, now) if report.pulses else 0
        if report.operations:
            dropped += sum(not self._add_operations(part, host) for part in report.operations)
            for recent in self._operations[host.pod].values():
                recent.trim()
        return dropped

    def window(self, pods: int, now: datetime) -> GangWindow | None:
        """None if the job has sent nothing of either sort."""
        if not self._heard:
            return None
        fresh = {
            host: log.summary()
            for host, log in self._anomalies.items()
            if log.reported_at and now - log.reported_at <= _AGENT_SILENCE
        }
        news, new_steps, self._new_steps = self._news(), self._new_steps, 0
        for recent in self._processes():
            recent.news.clear()
        return GangWindow(
            arrived=self._arrived(),
            new_operations=news,
            steps={
                rank: StepLog(log.numbers[:]) for rank, log in self._steps.items() if log.numbers
            },
            new_steps=new_steps,
            pods=pods,
            hosts=dict(self._hosts),
            heartbeats=tuple(self._heartbeats.values()),
            last_heard=min(self._heard.values()) if len(self._heard) >= pods else None,
            watched_pods=frozenset(host.pod for host in fresh),
            anomalies={host.node: anomalies for host, anomalies in fresh.items()},
        )

    @property
    def step_ms(self) -> tuple[float, ...]:
        return self._steps.get(0, StepLog()).step_ms

    def snapshot(self) -> GangSnapshot:
        return GangSnapshot(
            operations=pack(self._arrived()),
            new_operations=tuple(self._news().items()),
            hosts=self._hosts,
            heartbeats=tuple(self._heartbeats.values()),
            steps=tuple((rank, tuple(log.numbers)) for rank, log in self._steps.items()),
            new_steps=self._new_steps,
            heard=self._heard,
            anomalies=tuple(self._anomalies.items()),
        )

    @classmethod
    def restored(cls, snapshot: GangSnapshot) -> Self:
        history = cls()
        history._hosts, history._heard = dict(snapshot.hosts), dict(snapshot.heard)
        history._anomalies.update((host, replace(log)) for host, log in snapshot.anomalies)
        news, history._new_steps = dict(snapshot.new_operations), snapshot.new_steps
        for part in snapshot.operations:
            stream = Stream(*part.stream)
            own = history._operations[snapshot.hosts[stream.host].pod]
            recent = own.setdefault(stream.process, RecentOperations())
            recent.add(stream, part.columns)
            recent.news = {known: news[known] for known in recent.news if known in news}
        for heard in snapshot.heartbeats:
            history._shape = heard.heartbeat.run, heard.heartbeat.world_size
            history._heartbeats[heard.heartbeat.rank] = heard
            history._ranks_on[heard.host.pod] += 1
        history._steps.update(
            (rank, StepLog(array("d", numbers))) for rank, numbers in snapshot.steps
        )
        return history

    def _processes(self) -> list[RecentOperations]:
        return [recent for own in self._operations.values() for recent in own.values()]

    def _arrived(self) -> Operations:
        return {s: rows for recent in self._processes() for s, rows in recent.as_arrived().items()}

    def _news(self) -> dict[Stream, int]:
        return {s: added for recent in self._processes() for s, added in recent.news.items()}

    def _add_operations(self, part: StreamReport, host: Host) -> bool:
        # The pod's name comes first: a hostname is only the pod's own word.
        stream = Stream(f"{host.pod}/{part.stream[0]}", *part.stream[1:])
        process, own = stream.process, self._operations[host.pod]
        if process not in own and len(own) >= _MAX_PROCESSES_A_POD:
            return False
        recent = own.get(process) or RecentOperations()
        try:
            recent.add(stream, part.columns)
        except ValueError:
            return False
        own[process], self._hosts[stream.host] = recent, host
        return True

    def _add_heartbeats(self, heartbeats: Sequence[Heartbeat], host: Host, now: datetime) -> int:
        """Returns how many were over the limit."""
        latest, steps, dropped = self._heartbeats, self._steps, 0
        self._hosts[host.pod] = host
        for heartbeat in heartbeats:
            if self._shape != (shape := (heartbeat.run, heartbeat.world_size)):
                self._shape = shape
                for kept in latest, steps, self._ranks_on:
                    kept.clear()
            if (rank := heartbeat.rank) not in latest:
                if self._ranks_on[host.pod] >= _MAX_PROCESSES_A_POD:
                    dropped += 1
                    continue
                self._ranks_on[host.pod] += 1
            latest[rank] = Heard(heartbeat, host, now)
            further = steps[rank].add(heartbeat)
            if rank == 0:
                self._new_steps += further
        return dropped


def _ranks_in_world(operations: Operations) -> dict[Process, int]:
    """Inspector has no global rank, but a communicator of all processes is numbered like one."""
    world = len({stream.process for stream in operations})
    return {stream.process: stream.rank for stream in operations if stream.ranks == world}
