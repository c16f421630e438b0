"""What a detector concludes about a running job."""

from dataclasses import dataclass

from paceline.api.diagnosis import Baseline, Finding

PAST_STORED = 5


@dataclass(frozen=True)
class Diagnosis:
    baseline: Baseline | None
    findings: tuple[Finding, ...] = ()
    past: tuple[Finding, ...] = ()
    heard: bool = True
    """False while any rank's telemetry is missing."""
    step_ms: float | None = None
    """The recent step time; None while there is too little to go on."""
    slow_at_times: bool = False
    """Whether any judged step was slow under the job's own plan."""
    slow_throughout: bool = False
    """Whether all were, and the step before too. A fault's first step is too mixed to place."""

    @property
    def judged(self) -> bool:
        return self.step_ms is not None
