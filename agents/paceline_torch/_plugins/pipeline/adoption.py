"""Adopts the schedule that a job already runs, in place, at its first training step."""

import logging
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

from paceline.wire.channels import MAX_ACTIVATIONS_ENV
from paceline.wire.directive import Directive, DirectiveError
from paceline.wire.records import MAX_TEXT_LENGTH
from paceline_torch import _patches, _process
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.directives import Change
from paceline_torch._failsafe import guarded
from paceline_torch._measure.timing import capturing
from paceline_torch._plugins.pipeline import schedules
from paceline_torch._plugins.pipeline.layout import read_layout, within_caps
from paceline_torch._plugins.pipeline.pipeline import Pipeline
from paceline_torch._plugins.pipeline.telemetry import PipelinePart
from paceline_torch._runtime import Runtime

log = logging.getLogger("paceline")

_TAKES_TURNS = "the job takes turns between several schedules"

_adoptions: dict[int, "_Adoption"] = {}
"""By the schedule's id, for as long as it lives."""


@cache
def install() -> None:
    """Has every schedule of torch's adopted."""

    def watched(step: Any) -> Callable[..., Any]:
        def watched_step(self: Any, *args: Any, **kwargs: Any) -> Any:
            with watching(self):
                return step(self, *args, **kwargs)

        return watched_step

    for base in "PipelineScheduleSingle", "PipelineScheduleMulti":
        _patches.wrap(f"torch.distributed.pipelining.schedules.{base}.step", watched)


@contextmanager
def watching(schedule: Any, caps: tuple[int, ...] | None = None) -> Iterator[None]:
    """Around one call of the schedule's `step()`. `caps` has each rank's, if they are given."""
    _adopt(schedule, caps)
    adoption = _adoptions.get(id(schedule))
    if not adoption or adoption.is_stepping or capturing():
        yield
        return
    runtime, is_training = _process.runtime, schedules.is_training(schedule)
    pipeline = adoption.pipeline if is_training else None
    adoption.is_stepping = True
    try:
        if runtime and is_training:
            _begin_step(runtime, adoption)
        waits = runtime.waits if runtime else None
        with pipeline.step(schedule, waits) if pipeline else nullcontext():
            yield
    finally:
        adoption.is_stepping = False
        if runtime:
            runtime.is_in_schedule = False
    if runtime:
        guarded(runtime.end_schedule_step if is_training else runtime.restart_step)(adoption.device)


@guarded
def _adopt(schedule: Any, caps: tuple[int, ...] | None) -> None:
    known = _adoptions.get(id(schedule))
    if schedules.is_training(schedule) and not (known and known.fits(schedule)):
        if not known:
            weakref.finalize(schedule, _adoptions.pop, id(schedule), None)
        _adoptions[id(schedule)] = _Adoption(schedule, caps)


@guarded
def _begin_step(runtime: Runtime, adoption: "_Adoption") -> None:
    runtime.plugin(Pipelines).follow(adoption)
    runtime.begin_schedule_step()


class _Adoption:
    """One schedule. It holds no reference to it, and so keeps no model alive."""

    def __init__(self, schedule: Any, caps: tuple[int, ...] | None) -> None:
        self._name = type(schedule).__name__
        self._microbatches = schedules.microbatches_of(schedule)
        self._loaded = schedules.loaded_order(schedule)
        self.device = schedules.device_of(schedule)
        self.is_stepping = False
        self.has_stepped = False
        self.declined = ""
        self.pipeline: Pipeline | None = None
        try:
            stock = read_layout(schedule)
        except schedules.CannotAdopt as reason:
            self.declined = str(reason)
            return
        layout = within_caps(stock, caps) if caps else stock
        stated = caps[layout.index] if caps else stated_cap()
        self.pipeline = Pipeline(layout, stated, stock=layout == stock)

    def fits(self, schedule: Any) -> bool:
        """A job may change its schedule between steps. It must do so on all ranks, and so do we."""
        return self.is_stepping or (
            self._microbatches == schedules.microbatches_of(schedule)
            and self._loaded is schedules.loaded_order(schedule)
        )

    @property
    def cannot_replan(self) -> str:
        reason = self.declined or (self.pipeline and self.pipeline.cannot_replan)
        return f"{self._name} cannot be re-planned: {reason}"[:MAX_TEXT_LENGTH] if reason else ""


class Pipelines:
    """The plug-in that re-plans the schedule which the job has stepped last."""

    instructions = "pipeline_order", "delegated_links"

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._current: _Adoption | None = None
        self._has_unreported_step = False
        self._last_warning = ""

    def follow(self, adoption: _Adoption) -> None:
        """A step of this schedule begins. The plan of any other schedule lapses."""
        self._has_unreported_step = True
        if adoption is self._current:
            return
        if adoption.has_stepped:
            adoption.declined = adoption.declined or _TAKES_TURNS
        else:
            self._runtime.restart_step(adoption.device)
        self._withdraw_plan()
        self._runtime.note_lapsed(self.instructions)
        self._current = adoption
        adoption.has_stepped = True

    def check(self, directive: Directive) -> None:
        adoption = self._current
        asks = directive.pipeline_order is not None or directive.delegated_links
        if adoption and adoption.declined and asks:
            raise DirectiveError(f"unfit: {adoption.declined}")
        if adoption and adoption.pipeline:
            adoption.pipeline.check(directive)

    def prepare(self, directive: Directive, ballot: Ballot) -> Change:
        adoption = self._current
        if not (adoption and adoption.pipeline):
            return Change(lambda: None)
        self.check(directive)  # the job may have changed its schedule since the first check
        change = adoption.pipeline.prepare(directive, ballot, lambda: self._runtime.steps_done)

        def objection() -> str:
            if adoption is not self._current:
                return "unfit: the job has changed its schedule"
            return change.objection()

        return change._replace(objection=objection)

    def begin_step(self) -> None:
        """The schedule's own step does all that is needed."""

    def end_step(self) -> PipelinePart | None:
        adoption = self._current
        if not (adoption and self._has_unreported_step):
            return None
        self._has_unreported_step = False
        reason = adoption.cannot_replan
        if reason and reason != self._last_warning:
            log.warning("%s. It runs as it is.", reason)
            self._last_warning = reason
        return PipelinePart(adoption.pipeline.traced if adoption.pipeline else None, reason)

    def close(self) -> None:
        self._withdraw_plan()
        self._current = None
        _adoptions.clear()

    def _withdraw_plan(self) -> None:
        if self._current and self._current.pipeline:
            self._current.pipeline.withdraw_plan()


def stated_cap() -> int | None:
    text = os.environ.get(MAX_ACTIVATIONS_ENV, "").strip()
    if text and not (text.isdecimal() and int(text)):
        raise ValueError(f"{MAX_ACTIVATIONS_ENV} must be a whole number from 1, not {text!r}")
    return int(text) if text else None
