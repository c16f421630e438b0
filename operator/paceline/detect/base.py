"""What the tracker needs of a detector."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from paceline.api.diagnosis import Baseline, Finding
from paceline.api.policy import StragglerPolicySpec
from paceline.telemetry.store import Telemetry

RELEARNING_STEPS = 50


@dataclass(frozen=True)
class Prior:
    baseline: Baseline | None
    findings: tuple[Finding, ...]
    """The detector's own open ones."""
    quiet: Sequence[Finding] = ()
    """Those that flap, and are between two episodes."""


@dataclass(frozen=True)
class Candidate:
    """A fault that a detector sees now, dated as if it were new. Any keeps a known one open."""

    finding: Finding
    opens: bool = True
    """The evidence is enough for a new finding."""
    updates: bool = True
    """Its figures may replace those of a known one."""
    is_another: bool = False
    """It takes a known one's place, and is dated and placed afresh."""


def unchanged(findings: Iterable[Finding]) -> tuple[Candidate, ...]:
    return tuple(Candidate(finding, opens=False, updates=False) for finding in findings)


@dataclass(frozen=True, kw_only=True)
class Pace:
    step_ms: float
    """The recent step time."""
    steps_ms: Sequence[float]
    """The latest steps' times, oldest first."""
    slow_at_times: bool
    """Whether any judged step was slow under the job's own plan."""
    slow_throughout: bool
    """Whether all were, and some before them. A fault's first step is too mixed to place."""
    workload_grew: bool = False
    """All ranks have computed longer for `RELEARNING_STEPS`, and none has waited longer."""


@dataclass(frozen=True)
class Detection:
    baseline: Baseline | None
    """The prior one, or a better one. It never rises, so a lasting fault stays a fault."""
    candidates: Sequence[Candidate] = ()
    pace: Pace | None = None
    """None while there are too few steps to judge."""
    heard: bool = True
    """Whether it has recent data from every rank that it needs."""
    workings: object = None
    """What it compared, for `paceline analyze` to draw."""


class Detector(Protocol):
    """Pure and stateless. It reports what it sees, and the tracker opens and closes findings."""

    def owns(self, finding: Finding) -> bool:
        """Whether a stored finding is of the kind that it reports."""

    def detect(
        self, telemetry: Telemetry, prior: Prior, policy: StragglerPolicySpec, now: datetime
    ) -> Detection | None:
        """None if it has no data. Silence proves nothing, so its findings then stay open."""
