"""What is known of a demo's run so far."""

import re
import time
from dataclasses import dataclass, field
from pathlib import Path

from paceline.api.base import Event
from paceline.api.job import TrainingJobStatus
from paceline.api.remediation import Remediation
from paceline_lab.demo.script import PIPELINE, Script

STAGES = 4
DELAY_MS = 60

STEP_LINE = re.compile(r"^step (\d+) +loss (\S+) +([\d.]+) ms$", re.MULTILINE)


@dataclass(frozen=True)
class Step:
    """A step as the training script itself timed it, so that Paceline does not grade itself."""

    number: int
    loss: float
    ms: float
    seen_at: float


class StepLog:
    """Follows the file that the example's last stage prints to."""

    def __init__(self, file: Path) -> None:
        self._file, self._offset = file, 0

    def new_steps(self) -> list[Step]:
        with self._file.open("rb") as log:
            log.seek(self._offset)
            text, newline, _ = log.read().rpartition(b"\n")
        self._offset += len(text + newline)
        lines = STEP_LINE.findall(text.decode(errors="replace"))
        return [Step(int(n), float(loss), float(ms), time.monotonic()) for n, loss, ms in lines]


@dataclass(frozen=True)
class JobState:
    status: TrainingJobStatus = field(default_factory=TrainingJobStatus)
    remediations: tuple[Remediation, ...] = ()
    events: tuple[Event, ...] = ()
    """All so far, in order."""
    restarts: int = 0
    """Pods or processes that were started a second time."""


@dataclass
class Run:
    hosts: list[str]
    """Where each stage runs."""
    script: Script = PIPELINE
    steps: list[Step] = field(default_factory=list)
    job: JobState = field(default_factory=JobState)
    fault_started_at: float = 0.0
    fault_began_in: int | None = None
    fault_ended_in: int | None = None
    """The steps that were under way at those moments."""
    bad_spine: str | None = None
    rerouted_from: int | None = None
    """The first step that began with no route through it."""

    @property
    def switches(self) -> list[int]:
        """The steps at which repairs took effect. Only an unverified one has a successor."""
        applied = (r.status.applied_at_step for r in self.job.remediations if r.status)
        return sorted(step for step in (*applied, self.rerouted_from) if step is not None)

    @property
    def current_step(self) -> int:
        return self.steps[-1].number + 1 if self.steps else 0

    @property
    def fault_is_on(self) -> bool:
        return self.fault_began_in is not None and self.fault_ended_in is None
