"""Each rank's latest heartbeat, and the step times and waits that its heartbeats have carried."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property, partial
from typing import Any

from msgspec import convert

from paceline.telemetry.nccl.operations import Process, Stream
from paceline.telemetry.sources.base import MAX_PROCESSES_A_POD, Delivery, Host
from paceline.telemetry.step_matching import StepMatching
from paceline.telemetry.sum_log import SumLog
from paceline.telemetry.sums import REPORTED
from paceline.wire.records import Heartbeat, Wait
from paceline.wire.reports import ProcessReport

_NO_STEPS = SumLog()
_ALIVE = timedelta(seconds=10)


@dataclass(slots=True)
class Received:
    heartbeat: Heartbeat
    host: Host
    at: datetime
    held_gil_at: datetime | None = None
    """When its process was last seen to run, since this heartbeat."""
    is_gone: bool = False
    """Its process has ended since this heartbeat."""

    @property
    def process(self) -> Process:
        """Its rank stands for its pid, which another container of the pod may share."""
        return Process(self.host.pod, self.heartbeat.rank)


@dataclass(frozen=True)
class Heartbeats:
    latest: tuple[Received, ...] = ()
    by_rank: Mapping[int, SumLog] = field(default_factory=dict)
    """For those that have ended a step."""
    are_unmatched: bool = False
    """The ranks give one step different numbers, so comparing them could name an innocent one."""

    @cached_property
    def logs(self) -> Mapping[Process, SumLog]:
        ranks = self.by_rank
        return {
            r.process: ranks[r.heartbeat.rank] for r in self.latest if r.heartbeat.rank in ranks
        }


class HeartbeatSource:
    def __init__(self) -> None:
        self._run: tuple[str, int] | None = None
        self._latest: dict[int, Received] = {}
        self._logs: dict[int, SumLog] = {}
        self._ranks_on = Counter[str]()
        self._matching = StepMatching()

    @property
    def step_ms(self) -> tuple[float, ...]:
        return tuple((self._logs.get(0, _NO_STEPS).step_table.duration_us / 1000).tolist())

    def add(self, delivery: Delivery) -> int:
        report, _, host, now = delivery
        latest, dropped = self._latest, 0
        for rank in report.gil_holders:
            self._note_silence(rank, host, held_gil_at=now)
        for rank in report.gone_ranks:
            self._note_silence(rank, host, is_gone=True)
        for heartbeat in report.pulses:
            if self._run != (heartbeat.run, heartbeat.world_size):
                if self._is_stray(heartbeat, now):
                    continue
                self._begin_run(heartbeat)
            if (rank := heartbeat.rank) not in latest:
                if self._ranks_on[host.pod] >= MAX_PROCESSES_A_POD:
                    dropped += 1
                    continue
                self._ranks_on[host.pod] += 1
            latest[rank] = Received(heartbeat, host, now)
            if not self._matching.accepts(heartbeat):
                self._logs.clear()
                continue
            try:
                self._add_step(heartbeat, host)
            except ValueError:
                dropped += 1
        return dropped

    def view(self, now: datetime) -> Heartbeats:
        return Heartbeats(
            tuple(self._latest.values()), dict(self._logs), self._matching.is_unmatched
        )

    def dump(self) -> dict[str, Any]:
        latest = self._latest.values()
        return {
            "pulses": [_stored(received) for received in latest],
            "waits": [partial(log.to_report, Process("", n)) for n, log in self._logs.items()],
            "matching": self._matching.dump(),
        }

    def load(self, fields: dict[str, Any]) -> None:
        self._matching = StepMatching.load(fields["matching"])
        for stored in fields["pulses"]:
            received = convert(stored | {"heartbeat": stored["pulse"]}, Received)
            heartbeat = received.heartbeat
            self._run = heartbeat.run, heartbeat.world_size
            self._latest[heartbeat.rank] = received
            self._ranks_on[received.host.pod] += 1
        for part in convert(fields["waits"], list[ProcessReport]):
            self._logs[part.pid] = _NO_STEPS.with_report(self._latest[part.pid].process, part)
        for rank, numbers in fields["steps"]:  # as the first release wrote them
            for at in range(0, len(numbers), 3):
                known, (done, step_ms, sync_ms) = self._latest[rank], numbers[at : at + 3]
                step = {"steps_done": int(done), "step_ms": step_ms, "sync_ms": sync_ms or None}
                self._add_step(replace(known.heartbeat, **step), known.host)

    def _note_silence(self, rank: int, host: Host, **why: Any) -> None:
        """A pod speaks only for its own ranks."""
        if (known := self._latest.get(rank)) and known.host == host:
            self._latest[rank] = replace(known, **why)

    def _is_stray(self, heartbeat: Heartbeat, now: datetime) -> bool:
        """Whether a heartbeat of another run should be passed over, and not begin that run.

        A rank that has left may say goodbye late. And a helper process, such as an evaluation,
        may step an optimizer beside the job's ranks, as a job of one rank.
        """
        if not self._latest:
            return False
        if heartbeat.exited and not heartbeat.failure:
            return True
        living = (r for r in self._latest.values() if not r.heartbeat.exited)
        return heartbeat.world_size == 1 and any(
            now - r.at < _ALIVE and r.heartbeat.world_size > 1 for r in living
        )

    def _begin_run(self, heartbeat: Heartbeat) -> None:
        self._run = heartbeat.run, heartbeat.world_size
        self._matching = StepMatching()
        for kept in self._latest, self._logs, self._ranks_on:
            kept.clear()

    def _add_step(self, heartbeat: Heartbeat, host: Host) -> None:
        rank, number = heartbeat.rank, heartbeat.steps_done - 1
        log = self._logs.get(rank, _NO_STEPS)
        if heartbeat.step_ms is None or number <= log.last_step:
            return
        waits = heartbeat.waits or ()
        if heartbeat.sync_ms is not None:
            ms = heartbeat.sync_ms
            waits = (Wait("world", "gradient sync", rank, heartbeat.world_size, ms, ms),)
        sums = (
            (
                Stream(host.pod, rank, group, "", position, ranks, 0, operation),
                (number, 0, 1, int(1000 * total_ms), -1, 0, 0, int(1000 * most_ms)),
            )
            for group, operation, position, ranks, total_ms, most_ms in waits
        )
        step_us, for_a_cpu_us = int(1000 * heartbeat.step_ms), int(1000 * heartbeat.cpu_wait_ms)
        step = number, step_us, heartbeat.ended_us, 0, 0, 0, 0, for_a_cpu_us, 0
        self._logs[rank] = log.extended(REPORTED, step, sums)


def _stored(received: Received) -> dict[str, Any]:
    return {
        "pulse": received.heartbeat,
        "host": received.host,
        "at": received.at,
        "held_gil_at": received.held_gil_at,
        "is_gone": received.is_gone,
    }
