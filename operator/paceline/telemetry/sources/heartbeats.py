"""Each rank's latest heartbeat, and the step times that its heartbeats have carried."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import convert

from paceline.telemetry.nccl.operations import Floats
from paceline.telemetry.sources.base import MAX_PROCESSES_A_POD, Delivery, Host
from paceline.wire.records import Heartbeat

KEPT_STEPS = 256
_FIELDS = 3


@dataclass(slots=True)
class Received:
    heartbeat: Heartbeat
    host: Host
    at: datetime


class StepLog:
    """One rank's latest steps, as plain numbers, since every view takes a copy."""

    __slots__ = ("numbers",)

    def __init__(self, numbers: "array[float] | None" = None) -> None:
        self.numbers = numbers or array("d")
        """For each step: how many were done with it, its time, and its time in gradient sync."""

    @property
    def steps_done(self) -> int:
        return int(self.numbers[-_FIELDS]) if self.numbers else 0

    @property
    def step_ms(self) -> tuple[float, ...]:
        return tuple(self.numbers[1::_FIELDS])

    def columns(self) -> Floats:
        return np.array(self.numbers).reshape(-1, _FIELDS).T

    def add(self, heartbeat: Heartbeat) -> int:
        """Returns how many steps further the rank now is."""
        numbers, done = self.numbers, heartbeat.steps_done
        further = done - int(numbers[-_FIELDS]) if numbers else done
        if heartbeat.step_ms is None or further <= 0:
            return 0
        numbers.fromlist([done, heartbeat.step_ms, heartbeat.sync_ms or 0])
        del numbers[: -KEPT_STEPS * _FIELDS]
        return further


@dataclass(frozen=True)
class Heartbeats:
    latest: tuple[Received, ...] = ()
    steps: Mapping[int, StepLog] = field(default_factory=dict)
    """By rank, for those that have ended a step."""
    new_steps: int = 0
    """How many rank 0 has done since the last pass."""

    @cached_property
    def step_ms(self) -> tuple[float, ...]:
        return self.steps.get(0, StepLog()).step_ms

    @property
    def times_sync(self) -> bool:
        return 0 in self.steps and any(self.steps[0].numbers[2::_FIELDS])


class HeartbeatSource:
    def __init__(self) -> None:
        self._run: tuple[str, int] | None = None
        self._latest: dict[int, Received] = {}
        self._steps: defaultdict[int, StepLog] = defaultdict(StepLog)
        self._ranks_on, self._new_steps = Counter[str](), 0

    @property
    def step_ms(self) -> tuple[float, ...]:
        return self._steps.get(0, StepLog()).step_ms

    def add(self, delivery: Delivery) -> int:
        report, _, host, now = delivery
        latest, steps, dropped = self._latest, self._steps, 0
        for heartbeat in report.pulses:
            if self._run != (run := (heartbeat.run, heartbeat.world_size)):
                self._run = run
                for kept in latest, steps, self._ranks_on:
                    kept.clear()
            if (rank := heartbeat.rank) not in latest:
                if self._ranks_on[host.pod] >= MAX_PROCESSES_A_POD:
                    dropped += 1
                    continue
                self._ranks_on[host.pod] += 1
            latest[rank] = Received(heartbeat, host, now)
            further = steps[rank].add(heartbeat)
            if rank == 0:
                self._new_steps += further
        return dropped

    def view(self, now: datetime) -> Heartbeats:
        steps = {rank: StepLog(log.numbers[:]) for rank, log in self._steps.items() if log.numbers}
        return Heartbeats(tuple(self._latest.values()), steps, self._new_steps)

    def mark_seen(self) -> None:
        self._new_steps = 0

    def dump(self) -> dict[str, Any]:
        latest = self._latest.values()
        return {
            "pulses": [{"pulse": r.heartbeat, "host": r.host, "at": r.at} for r in latest],
            "steps": [(rank, log.numbers[:]) for rank, log in self._steps.items()],
            "new_steps": self._new_steps,
        }

    def load(self, fields: dict[str, Any]) -> None:
        for stored in fields["pulses"]:
            received = convert(stored | {"heartbeat": stored["pulse"]}, Received)
            heartbeat = received.heartbeat
            self._run, self._latest[heartbeat.rank] = (
                (heartbeat.run, heartbeat.world_size),
                received,
            )
            self._ranks_on[received.host.pod] += 1
        self._steps.update((rank, StepLog(array("d", log))) for rank, log in fields["steps"])
        self._new_steps = fields["new_steps"]
