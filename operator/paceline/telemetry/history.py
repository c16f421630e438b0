"""The recent steps of one attempt, put together from records that arrive in any order."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from statistics import median

from paceline.pipeline import Problem
from paceline.telemetry.steps import Step, join
from paceline.wire.records import StepRecord

KEPT_STEPS = 64
_MIN_SILENCE = timedelta(seconds=10)
_SILENT_STEPS = 3


@dataclass(frozen=True)
class Host:
    pod: str
    node: str


@dataclass(frozen=True)
class Window:
    steps: tuple[Step, ...]
    """Oldest first, never empty, and all of one run. Step numbers may skip."""
    hosts: Mapping[int, Host]
    """Where each rank runs."""


class History:
    def __init__(self) -> None:
        self._shape: tuple[str, int] | None = None
        self._hosts: dict[int, Host] = {}
        self._partial: dict[int, dict[int, StepRecord]] = {}
        self._steps: deque[Step] = deque(maxlen=KEPT_STEPS)
        self._last_heard: datetime | None = None

    def add(self, record: StepRecord, host: Host, now: datetime) -> bool:
        """Take one record, and say whether it completed a step.

        Raises ValueError, and drops the step, when its records contradict each other.
        """
        if self._shape != (shape := (record.run, record.world_size)):
            self._shape = shape
            self._partial.clear()
            self._steps.clear()
        if self._steps and record.step <= self._steps[-1].number:
            return False

        self._hosts[record.rank] = host
        ranks = self._partial.setdefault(record.step, {})
        ranks[record.rank] = record
        if len(ranks) < record.world_size:
            if len(self._partial) > KEPT_STEPS:
                del self._partial[min(self._partial)]
            return False

        self._partial = {n: partial for n, partial in self._partial.items() if n > record.step}
        step = join(list(ranks.values()))
        if self._steps and _pipeline_shape(step) != _pipeline_shape(self._steps[-1]):
            self._steps.clear()
        self._steps.append(step)
        self._last_heard = now
        return True

    def window(self, now: datetime) -> Window | None:
        """The recent steps; None while any rank's telemetry is missing."""
        if not self._steps or self._last_heard is None:
            return None
        if now - self._last_heard > patience(typical_step_ms(list(self._steps)[-_SILENT_STEPS:])):
            return None
        return Window(tuple(self._steps), dict(self._hosts))


def patience(step_ms: float) -> timedelta:
    """How long a rank may be silent before its telemetry counts as missing."""
    return max(_MIN_SILENCE, _SILENT_STEPS * timedelta(milliseconds=step_ms))


def typical_step_ms(steps: Sequence[Step]) -> float:
    return median(step.duration_ms for step in steps)


def typical_timings(steps: Sequence[Step]) -> Problem:
    """The median of each operation's and each link's time, over steps that have a pipeline."""
    problems = [step.pipeline.measured for step in steps if step.pipeline]

    def medians(rows: Sequence[tuple[float, ...]]) -> tuple[float, ...]:
        return tuple(round(median(column), 3) for column in zip(*rows, strict=True))

    return replace(
        problems[-1],
        forward_ms=medians([problem.forward_ms for problem in problems]),
        backward_ms=medians([problem.backward_ms for problem in problems]),
        weight_ms=medians([problem.weight_ms for problem in problems]),
        link_delay_ms=medians([problem.link_delay_ms for problem in problems]),
    )


def _pipeline_shape(step: Step) -> object:
    return step.pipeline and step.pipeline.own_order
