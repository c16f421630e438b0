"""Adopts the schedule that a job already runs, in place, at its first training step."""

import logging
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.distributed as dist

from paceline.wire.channels import MAX_ACTIVATIONS_ENV
from paceline.wire.records import MAX_TEXT_LENGTH, DirectiveState
from paceline_torch._failsafe import guarded
from paceline_torch._measure.timing import TimingEvent, capturing
from paceline_torch._plugins.pipeline import schedules
from paceline_torch._plugins.pipeline.layout import read_layout, within_caps
from paceline_torch._plugins.pipeline.pipeline import Pipeline
from paceline_torch._plugins.pipeline.telemetry import Reporter, StepTrace
from paceline_torch._plugins.routes.follower import Follower

log = logging.getLogger("paceline")

_adoptions: dict[int, "_Adoption"] = {}
"""By the schedule's id, for as long as it lives."""


@contextmanager
def watching(schedule: Any, caps: tuple[int, ...] | None = None) -> Iterator[None]:
    """Around one call of the schedule's `step()`. `caps` has each rank's, if they are given."""
    _adopt(schedule, caps)
    adoption = _adoptions.get(id(schedule))
    if not adoption or adoption.stepping or capturing():
        yield
        return
    training = schedules.is_training(schedule)
    adoption.stepping = True
    try:
        with adoption.pipeline.step(schedule) if adoption.pipeline and training else nullcontext():
            yield
    finally:
        adoption.stepping = False
    adoption.end_step(training)


@guarded
def _adopt(schedule: Any, caps: tuple[int, ...] | None) -> None:
    known = _adoptions.get(id(schedule))
    if schedules.is_training(schedule) and not (known and known.fits(schedule)):
        Follower.leave_to_pipeline()
        _release(id(schedule))
        weakref.finalize(schedule, _release, id(schedule))
        _adoptions[id(schedule)] = _Adoption(schedule, caps)


def _release(key: int) -> None:
    if (adoption := _adoptions.pop(key, None)) and adoption.pipeline:
        adoption.pipeline.agreement.close()


class _Adoption:
    """It holds no reference to the schedule, and so keeps no model alive."""

    def __init__(self, schedule: Any, caps: tuple[int, ...] | None) -> None:
        self._microbatches = schedules.microbatches_of(schedule)
        self._loaded = schedules.loaded_order(schedule)
        self._device = schedules.device_of(schedule)
        self._reporter = Reporter(dist.get_rank(), dist.get_world_size())
        self._steps_done, self._last_ended = 0, TimingEvent(self._device)
        self._name, self._declined, self._told = type(schedule).__name__, "", ""
        self.stepping = False
        self.pipeline: Pipeline | None = None
        try:
            stock = read_layout(schedule)
        except schedules.CannotAdopt as reason:
            self._declined = str(reason)
            return
        layout = within_caps(stock, caps) if caps else stock
        stated = caps[layout.index] if caps else stated_cap()
        self.pipeline = Pipeline(layout, stated, stock=layout == stock)

    def fits(self, schedule: Any) -> bool:
        """A job may change its schedule between steps. It must do so on all ranks, and so do we."""
        return self.stepping or (
            self._microbatches == schedules.microbatches_of(schedule)
            and self._loaded is schedules.loaded_order(schedule)
        )

    @guarded
    def end_step(self, training: bool) -> None:
        began, self._last_ended = self._last_ended, TimingEvent(self._device)
        if not training:
            return
        pipeline = self.pipeline
        if why := pipeline.cannot_replan if pipeline else self._declined:
            why = f"{self._name} cannot be re-planned: {why}"[:MAX_TEXT_LENGTH]
            if why != self._told:
                log.warning("%s. It runs as it is.", why)
            self._told = why
        stage = pipeline.traced if pipeline else None
        directive = pipeline.agreement.state if pipeline else DirectiveState()
        self._reporter.report(
            StepTrace(self._steps_done, began, self._last_ended, stage, directive, why)
        )
        self._steps_done += 1


def stated_cap() -> int | None:
    text = os.environ.get(MAX_ACTIVATIONS_ENV, "").strip()
    if text and not (text.isdecimal() and int(text)):
        raise ValueError(f"{MAX_ACTIVATIONS_ENV} must be a whole number from 1, not {text!r}")
    return int(text) if text else None
