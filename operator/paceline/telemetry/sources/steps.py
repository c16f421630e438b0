"""The recent steps of one attempt, put together from records that arrive in any order."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from statistics import median

from paceline.pipeline import Problem
from paceline.telemetry.sources.base import Host
from paceline.telemetry.steps import Step, combined, join
from paceline.wire.records import StepRecord
from paceline.wire.sampling import LARGE_JOB_RANKS, LARGE_JOB_STRIDE

KEPT_STEPS, _LEAST_KEPT = 64, 8
"""By number, so that a job that reports every few steps takes less room."""
_MIN_SILENCE = timedelta(seconds=10)
_SILENT_STEPS = 3


@dataclass(frozen=True)
class Window:
    steps: tuple[Step, ...]
    """Oldest first, never empty, and all of one run. Step numbers may skip."""
    hosts: Mapping[int, Host]
    """Where each rank runs."""


@dataclass(frozen=True)
class JoinedStep:
    step: Step
    run: str
    at: datetime
    hosts: dict[int, Host] | None = None
    """Where each rank runs, unless that is as it was."""


class StepSource:
    """Recordings hold its joined steps, which are far smaller than the ranks' records."""

    def __init__(self) -> None:
        self._shape: tuple[str, int] | None = None
        self._partial: dict[int, dict[int, tuple[StepRecord, Host]]] = {}
        self._run = ""
        self.hosts: dict[int, Host] = {}
        """By rank."""
        self._steps: deque[Step] = deque(maxlen=KEPT_STEPS)
        self._last_at: datetime | None = None

    def add(self, record: StepRecord, host: Host, now: datetime) -> JoinedStep | None:
        """Take one record, and return the step that it has completed.

        Raises ValueError, and drops the step, when its records contradict each other.
        """
        if self._shape != (shape := (record.run, record.world_size)):
            self._shape = shape
            self._partial.clear()
        if self._continues(record.run, record.world_size) and record.step <= self._steps[-1].number:
            return None

        ranks = self._partial.setdefault(record.step, {})
        ranks[record.rank] = record, host
        if len(ranks) < record.world_size:
            if len(self._partial) > KEPT_STEPS:
                del self._partial[min(self._partial)]
            return None

        self._partial = {n: partial for n, partial in self._partial.items() if n > record.step}
        hosts = {rank: host for rank, (_, host) in ranks.items()}
        step = join(
            [record for record, _ in ranks.values()],
            node_of={rank: host.node for rank, host in hosts.items()},
            before=self._steps[-1] if self._continues(record.run, record.world_size) else None,
        )
        joined = JoinedStep(step, record.run, now, None if hosts == self.hosts else hosts)
        self.adopt(joined)
        return joined

    def adopt(self, joined: JoinedStep) -> None:
        step = joined.step
        if not self._continues(joined.run, step.ranks) or _layout(step) != _layout(self._steps[-1]):
            self._steps.clear()
        self._steps.append(step)
        while len(self._steps) > _LEAST_KEPT and self._steps[0].number <= step.number - KEPT_STEPS:
            self._steps.popleft()
        self._run, self._last_at = joined.run, joined.at
        self.hosts = joined.hosts or self.hosts

    @property
    def step_ms(self) -> tuple[float, ...]:
        return tuple(step.duration_ms for step in self._steps)

    def dump(self) -> tuple[JoinedStep, ...]:
        """A source that adopts these has the same view."""
        if not (at := self._last_at):
            return ()
        first, *rest = (JoinedStep(step, self._run, at) for step in self._steps)
        return replace(first, hosts=self.hosts), *rest

    def _continues(self, run: str, ranks: int) -> bool:
        return bool(self._steps) and (run, ranks) == (self._run, self._steps[-1].ranks)

    def view(self, now: datetime) -> Window | None:
        """The recent steps; None while any rank's telemetry is missing."""
        if not self._steps or self._last_at is None:
            return None
        steps = tuple(self._steps)
        apart = LARGE_JOB_STRIDE / 2 if steps[-1].ranks >= LARGE_JOB_RANKS else 1
        if now - self._last_at > patience(apart * typical_step_ms(steps[-_SILENT_STEPS:])):
            return None
        return Window(steps, self.hosts)


def patience(step_ms: float) -> timedelta:
    """How long a rank may be silent before its telemetry counts as missing."""
    return max(_MIN_SILENCE, _SILENT_STEPS * timedelta(milliseconds=step_ms))


def typical_step_ms(steps: Sequence[Step]) -> float:
    return median(step.duration_ms for step in steps)


def typical_replicas(steps: Sequence[Step]) -> list[Problem]:
    """The median of each operation's and each link's time, over steps that have a pipeline."""
    by_replica = zip(*(step.pipeline.replicas for step in steps if step.pipeline), strict=True)
    return [combined([replica.measured for replica in each], median) for each in by_replica]


def typical_timings(steps: Sequence[Step]) -> Problem:
    """Of the slowest replica, for each operation and link."""
    return combined(typical_replicas(steps), max)


def _layout(step: Step) -> object:
    pipeline = step.pipeline
    stages = pipeline and (pipeline.own_order, [replica.ranks for replica in pipeline.replicas])
    return stages, bool(step.batch)
