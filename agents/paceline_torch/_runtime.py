"""The one object in a rank that owns the run, the step, the agreement and the report.

A runtime lasts as long as the job's default process group. torch's hooks tell it of the job's
steps, and it calls the plug-ins. Until the first step it has no thread, and writes nothing.
"""

import os
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from paceline.wire.channels import CHECKPOINT_FILE, DIRECTIVE_FILE_ENV
from paceline.wire.directive import Directive, DirectiveError
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.directives import Agreement, Change
from paceline_torch._agreement.run import Run
from paceline_torch._agreement.step_numbers import StepNumbers
from paceline_torch._failsafe import is_on
from paceline_torch._heartbeat import HeartbeatSender
from paceline_torch._measure import collectives
from paceline_torch._measure.groups import Positions, traffic
from paceline_torch._measure.steps import StepMeter
from paceline_torch._measure.waits import Waits, Whereabouts
from paceline_torch._optimizers import StepFinder, Update
from paceline_torch._plugins import Plugin
from paceline_torch._plugins.checkpoint import Checkpointer
from paceline_torch._report import FinishedStep, Reporter

P = TypeVar("P", bound=Plugin)

_LEAST_COMPARING_PERIOD_S = 0.25
_COMPARISONS_A_SECOND = 100
"""How often all ranks together compare their step numbers. Each time is three requests."""


class Runtime:
    def __init__(self) -> None:
        """All ranks make it at the same point of the program."""
        self.run = Run()
        self.plugins: list[Plugin] = []
        self._numbers = StepNumbers(self.run)
        self._positions = Positions()
        self._meter: StepMeter | None = None
        self._heartbeats = HeartbeatSender(self.run, self._whereabouts)
        self._reporter = Reporter(self.run, self._heartbeats)

        file = Path(os.environ[DIRECTIVE_FILE_ENV]) if os.environ.get(DIRECTIVE_FILE_ENV) else None
        self._agreement = Agreement("remedies", self.run, file, self, self._compare_numbers)
        self._compare_at = 0.0
        checkpoint_file = file and file.with_name(CHECKPOINT_FILE)
        self.checkpointer = Checkpointer(self.run, checkpoint_file, self._heartbeats)

        self._finder = StepFinder()
        self._schedule_has_stepped = False
        """Whether a schedule has ended a step since the optimizer's last update."""
        self.is_in_schedule = False
        """Whether a pipeline's step is under way, in which no optimizer may end a step."""
        self.has_explicit_steps = False
        """Whether an optimizer or a schedule has been seen, so that no weaker sign is needed."""

    @property
    def steps_done(self) -> int:
        return self._numbers.steps_done

    @property
    def waits(self) -> Waits | None:
        return self._meter.waits if self._meter else None

    @property
    def device(self) -> torch.device | None:
        """The device that computes. None before the first step."""
        return self._meter.device if self._meter else None

    def plugin(self, kind: type[P]) -> P:
        """The plug-in of this kind. If there is none, one is made from the runtime."""
        found = next((each for each in self.plugins if isinstance(each, kind)), None)
        if found is None:
            found = kind(self)  # type: ignore[call-arg]
            self.plugins.append(found)
        return found

    def start_heartbeats(self) -> None:
        self.run.read_name()
        self._heartbeats.start()

    # What the job does.

    def note_movement(self) -> None:
        self._heartbeats.note_movement()

    def before_update(self, update: Update, device: Callable[[], torch.device]) -> None:
        """An optimizer is about to step. Unless a schedule has just done so, that ends a step."""
        self.has_explicit_steps = True
        self.note_movement()
        if not self._finder.marks_step(update, traffic()):
            return
        if not (self._schedule_has_stepped or self.is_in_schedule):
            self.next_step(self.device or device())
        self._schedule_has_stepped = False

    def after_update(self) -> None:
        if self._finder.was_last_update():
            self.checkpointer.after_last_update(self.steps_done, self._numbers.positions)

    def next_step(self, device: torch.device) -> None:
        """Ends a step and begins the next. A probe that runs now is reported with the first."""
        self._end_step(device)
        self._begin_step()
        self._flush()

    def begin_schedule_step(self) -> None:
        """A pipeline's steps are its schedule's. All ranks share them, even with no optimizer."""
        self.has_explicit_steps = True
        self.is_in_schedule = True
        self._begin_step()

    def end_schedule_step(self, device: torch.device) -> None:
        self._schedule_has_stepped = True
        self._end_step(device)
        self._flush()

    def restart_step(self, device: torch.device) -> None:
        """What has run since the last step's end, such as an evaluation, belongs to no step."""
        self.note_movement()
        self._meter_on(device).restart_step()

    def _begin_step(self) -> None:
        """The one point at which a directive can take effect."""
        for plugin in self.plugins:
            plugin.begin_step()
        self._agreement.begin_step(self.steps_done, self._numbers.positions)

    def _end_step(self, device: torch.device) -> None:
        is_first = not self.steps_done
        positions = self._positions.at_end_of_step(device)
        number = self._numbers.end_step(positions)
        parts = [part for plugin in self.plugins if (part := plugin.end_step())]
        measured = self._meter_on(device).end_step(number)
        self._reporter.add(FinishedStep(number, positions, measured, self._agreement.state, parts))
        if is_first:
            self.start_heartbeats()

    def _flush(self) -> None:
        if self._meter:
            self._reporter.flush(self._meter.waits.sampler)
        # Not before a step has ended, since the plug-ins judge a directive by what they have seen.
        self._agreement.start()

    def _meter_on(self, device: torch.device) -> StepMeter:
        if not self._meter:
            self._meter = StepMeter(device)
            collectives.waits = self._meter.waits
        return self._meter

    def _whereabouts(self) -> Whereabouts:
        return self._meter.waits.whereabouts() if self._meter else Whereabouts()

    # Directives.

    def check(self, directive: Directive) -> None:
        plugins = list(self.plugins)
        known = [name for plugin in plugins for name in plugin.instructions]
        asks_for_a_plan = directive.pipeline_order is not None or directive.delegated_links
        if asks_for_a_plan and "pipeline_order" not in known:
            raise DirectiveError("unfit: this job has no pipeline")
        directive.check_asks_only(*known)
        for plugin in plugins:
            plugin.check(directive)

    def prepare(self, directive: Directive, ballot: Ballot) -> Change:
        """One change that is made of every plug-in's."""
        changes: list[Change] = []
        with ExitStack() as prepared:
            for plugin in list(self.plugins):
                changes.append(plugin.prepare(directive, ballot))
                prepared.callback(changes[-1].discard)
            discard = prepared.pop_all().close

        def apply() -> None:
            for change in changes:
                change.apply()
            # Ranks end a probe or a draw at different moments, and wait for the last in this step.
            may_pause = directive.reconnect or (directive.probe and directive.probe.links)
            if may_pause and self._meter:
                self._meter.leave_step_untimed()

        def objection() -> str:
            return next(filter(None, (change.objection() for change in changes)), "")

        notice = max((change.steps_of_notice for change in changes), default=0)
        return Change(apply, discard, objection, notice)

    def all_ranks_say(self, key: str) -> bool:
        """Whether all ranks call this with the same key, within about two steps' time."""
        return self._agreement.all_ranks_say(key)

    def note_lapsed(self, instructions: Collection[str]) -> None:
        """The job has replaced what these instructions applied to, so they are not in force."""
        state = self._agreement.state
        if state.instructions:
            kept = (each for each in state.instructions if each.instruction not in instructions)
            self._agreement.state = replace(state, instructions=tuple(kept))

    def _compare_numbers(self) -> None:
        if (now := time.monotonic()) >= self._compare_at:
            period_s = max(_LEAST_COMPARING_PERIOD_S, self.run.ranks / _COMPARISONS_A_SECOND)
            self._compare_at = now + period_s
            self.run.read_name()
            self._numbers.compare_with_peers()

    # The end.

    def report_failure(self, reason: str) -> None:
        """What is in force stays so, since the other ranks keep to it."""
        if not self.steps_done:
            self.run.read_name()
        self._heartbeats.stop(reason)

    def leave_to_parent(self) -> None:
        """For a fork of the rank's process."""
        self._heartbeats.leave_to_parent()

    def stop(self) -> None:
        """Ends the runtime's threads, and says goodbye. That is all that an exit needs."""
        self.run.ended.set()
        collectives.waits = None
        if self._meter and is_on():
            with suppress(RuntimeError):  # the job may be ending because its device has failed
                self._reporter.flush(self._meter.waits.sampler)
        self._heartbeats.stop()
        self._agreement.join()
        self.checkpointer.agreement.join()

    def close(self) -> None:
        """Also lets go of what the remedies hold, since the job may go on without its group."""
        self.stop()
        with ExitStack() as closing:
            while self.plugins:
                closing.callback(self.plugins.pop().close)
