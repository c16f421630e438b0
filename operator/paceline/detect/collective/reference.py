"""A job's best steps, and each process's time in operations against them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from paceline.detect.collective.faults import Span
from paceline.detect.collective.series import bridged, noise, ranked, rolling, typical, zeroed
from paceline.telemetry.nccl.operations import Flags, Floats
from paceline.telemetry.timeline import Timeline

COMPARABLE_STEPS = 8
_STEPS_BEFORE, _LEAST_STEPS_BEFORE = 24, 6
_SHARP_WITHIN_STEPS, _NEARLY_ALL = 4, 0.9


@dataclass(frozen=True, kw_only=True)
class Reference:
    best: Flags
    steps_ms: Floats
    """Each step's length, with no gaps."""
    time_ms: list[Floats]
    """Each series' times, with short gaps bridged."""
    waits_ms: Floats
    """By process and step, the time in operations. What is not logged counts as usual."""

    blurred_steps: int
    """How many steps on either side of a change the clock gets wrong."""

    @cached_property
    def excess_ms(self) -> Floats:
        return np.asarray(self.waits_ms - typical(self.waits_ms[:, self.best])[:, None])

    @property
    def everyones_ms(self) -> Floats:
        """By step, how much longer even the process that waits least has waited."""
        least = self.excess_ms.min(axis=0)
        return np.asarray(least - typical(least[self.best]))  # among many, one always waits less

    @property
    def step_ms(self) -> float:
        return float(typical(self.steps_ms[self.best]))

    def before(self, span: Span, unusual: Flags | None = None) -> Flags:
        """The steps to compare a span with. The job's own work may have grown since its best."""
        chosen = np.zeros(len(self.best), bool)
        chosen[: span.start] = True if unusual is None else ~unusual[: span.start]
        chosen[: self.best.argmax()] = False  # it was still warming up
        chosen[np.flatnonzero(chosen)[:-_STEPS_BEFORE]] = False
        if chosen.sum() < _LEAST_STEPS_BEFORE:
            chosen = self.best.copy()
            chosen[span.columns] = False
        return chosen

    def lost_ms(self, span: Span, before: Flags) -> float:
        """What a step in the span lost by the clock, or 0 if that may be noise."""
        if not before.any():
            return 0.0
        steps = span.stop - span.start
        during = self.steps_ms[span.columns][min(self.blurred_steps, steps // 2) :]
        sharp = before & (np.arange(len(before)) < span.start - self.blurred_steps)
        before = sharp if sharp.sum() >= _LEAST_STEPS_BEFORE else before
        lost_ms = float(typical(during) - typical(self.steps_ms[before]))
        doubt_ms = noise(self.steps_ms[before]) * np.sqrt(1 / steps + 1 / before.sum())
        return lost_ms if lost_ms > 2 * doubt_ms else 0.0


def learn_reference(timeline: Timeline, share: float) -> Reference:
    times = [bridged(series.time_ms) for series in timeline.series]
    waits: Floats = np.zeros((len(timeline.processes), len(timeline.steps)))
    for series, time_ms in zip(timeline.series, times, strict=True):
        presence = np.mean(~np.isnan(time_ms).all(axis=0))
        usual = zeroed(typical(time_ms))[:, None]
        waits[series.members] += np.where(np.isnan(time_ms), usual, time_ms) * (presence > 0.5)

    # Operations that run side by side would count twice.
    if (timeline.busy_ms > 0).mean() > _NEARLY_ALL and timeline.logged.mean() > _NEARLY_ALL:
        waits = np.where(
            timeline.busy_ms > 0, timeline.busy_ms, zeroed(typical(timeline.busy_ms))[:, None]
        )

    everyones = ranked(waits, 0.5, axis=0)
    known = ~np.isnan(timeline.step_ms)
    if known.any() and timeline.tells_time:
        columns = np.arange(len(known))
        steps_ms: Floats = np.interp(columns, columns[known], timeline.step_ms[known])
        if 1 / _SHARP_WITHIN_STEPS < timeline.blur_ms / typical(steps_ms) < _SHARP_WITHIN_STEPS:
            # What one step gains by a late dump, the next loses.
            steps_ms = _smoothed(steps_ms)
            # Nor is it sure in which step a stage's long wait for its first transfer lies.
            waits = _smoothed(waits) if timeline.has_pipeline else waits
    else:  # with no clock, waiting is taken to be half of a healthy step
        steps_ms = everyones + ranked(everyones, 0.2)
    # One dump may cover many steps, and then only the waits tell them apart.
    level = steps_ms if timeline.blur_ms < _SHARP_WITHIN_STEPS * typical(steps_ms) else everyones
    best = _best_steps(level, share * float(ranked(steps_ms, 0.25)))
    blurred = int(timeline.blur_ms / 2 / typical(steps_ms)) if timeline.tells_time else 0
    return Reference(
        best=best, steps_ms=steps_ms, time_ms=times, waits_ms=waits, blurred_steps=blurred
    )


def _smoothed(values: Floats) -> Floats:
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(1, 1)], mode="reflect")
    return np.asarray((padded[..., :-2] + padded[..., 1:-1] + padded[..., 2:]) / 3)


def _best_steps(level: Floats, tolerated_ms: float) -> Flags:
    window = int(np.clip(len(level) // 4, 1, COMPARABLE_STEPS))
    smoothed = rolling(np.pad(level, 1, mode="edge"), 3, 0.5)
    tolerance = tolerated_ms / 2 + 2 * float(typical(np.abs(np.diff(level, prepend=level[0]))))
    return np.asarray(
        smoothed <= max(rolling(level, window, 0.5).min(), smoothed.min()) + tolerance
    )
