"""Shows the step time in a job's status without turning etcd into a metrics store."""

from datetime import datetime, timedelta

from paceline.api.job import TrainingJobStatus

_REAL_MOVE = 0.05
_LEAST_INTERVAL = timedelta(seconds=10)


def with_step_time(
    new: TrainingJobStatus,
    old: TrainingJobStatus,
    step_ms: float | None,
    last_shown: datetime | None,
    now: datetime,
) -> TrainingJobStatus:
    """The step time causes a write only on a real move, and then not often.

    A change of health is written anyway, and takes the step time along so that the two agree.
    """
    if step_ms is None or new.baseline is None:
        return new.replace(step_time=None, slowdown=None)
    if old.step_time:
        moved = abs(step_ms / _parse(old.step_time) - 1) >= _REAL_MOVE
        rested = last_shown is None or now - last_shown >= _LEAST_INTERVAL
        if not ((moved and rested) or (new.health, new.baseline) != (old.health, old.baseline)):
            return new
    slowdown = max(0.0, step_ms / new.baseline.step_ms - 1)
    return new.replace(step_time=_format(step_ms), slowdown=f"{slowdown:.0%}")


def _format(ms: float) -> str:
    rounded = float(f"{ms:.3g}")
    return f"{rounded:g}ms" if rounded < 1000 else f"{rounded / 1000:g}s"


def _parse(text: str) -> float:
    return float(text[:-2]) if text.endswith("ms") else float(text[:-1]) * 1000
