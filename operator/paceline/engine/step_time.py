"""Shows the step time in a job's status without turning etcd into a metrics store."""

from datetime import datetime, timedelta
from statistics import median

from paceline.api.diagnosis import Health
from paceline.api.job import TrainingJobStatus
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.base import Pace

_REAL_MOVE = 0.05
_LEAST_INTERVAL = timedelta(seconds=10)


def with_step_time(
    new: TrainingJobStatus,
    old: TrainingJobStatus,
    pace: Pace | None,
    policy: StragglerPolicySpec,
    last_shown: datetime | None,
    now: datetime,
) -> TrainingJobStatus:
    """The step time causes a write only on a real move, and then not often.

    Health changes only once a few steps agree. Until then the step time stays with it, at the last
    steps for which that health held, so that the two never contradict each other.
    """
    if pace is None or new.baseline is None:
        return new.replace(step_time=None, slowdown=None)
    healthy_ms, share = new.baseline.step_ms, policy.slowdown_share

    def agrees(ms: float) -> bool:
        if new.health is Health.HEALTHY:
            return round(ms / healthy_ms - 1, 2) < share
        # Probes may find a bad path before it has slowed the job.
        by_steps = new.health is Health.DEGRADED and not any(f.path for f in new.findings)
        return not by_steps or ms / healthy_ms - 1 >= share / 2

    agreeing = list(filter(agrees, pace.steps_ms))[-policy.persistence.steps :]
    if not agrees(pace.step_ms) and not agreeing:
        return new.replace(step_time=None, slowdown=None)
    step_ms = pace.step_ms if agrees(pace.step_ms) else median(agreeing)
    if old.step_time and agrees(shown_ms := _parse(old.step_time)):
        moved = abs(step_ms / shown_ms - 1) >= _REAL_MOVE
        rested = last_shown is None or now - last_shown >= _LEAST_INTERVAL
        if not ((moved and rested) or (new.health, new.baseline) != (old.health, old.baseline)):
            return new
    slowdown = max(0.0, step_ms / healthy_ms - 1)
    return new.replace(step_time=_format(step_ms), slowdown=f"{slowdown:.0%}")


def _format(ms: float) -> str:
    rounded = float(f"{ms:.3g}")
    return f"{rounded:g}ms" if rounded < 1000 else f"{rounded / 1000:g}s"


def _parse(text: str) -> float:
    return float(text[:-2]) if text.endswith("ms") else float(text[:-1]) * 1000
