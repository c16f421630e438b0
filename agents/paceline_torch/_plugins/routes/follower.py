"""Follows the directives of a job that is no pipeline, and writes its step records."""

from collections import deque
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from paceline.wire.channels import STEPS_SUFFIX
from paceline.wire.directive import CAPABILITIES, Directive, DirectiveError
from paceline.wire.records import CollectivesRecord, DirectiveState, StepRecord
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.directives import Agreement, Change
from paceline_torch._heartbeat import HeartbeatSender
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._plugins.routes import router
from paceline_torch._plugins.routes.models import count_models
from paceline_torch._writer import TelemetryWriter, next_run_of_steps

_MAX_STEPS_AHEAD = 16


class Rebalancing(Protocol):
    def check(self, directive: Directive) -> None: ...

    def prepare(self, directive: Directive, ballot: Ballot) -> Change: ...


class Trace(Protocol):
    """A part of a step's record."""

    @property
    def reached(self) -> bool: ...

    def fields(self, began: TimingEvent) -> dict[str, Any]: ...


class _Step(NamedTuple):
    began: TimingEvent
    ended: TimingEvent
    traces: list[Trace]
    fields: dict[str, Any]

    @property
    def reached(self) -> bool:
        return self.ended.reached and all(trace.reached for trace in self.traces)


class Follower:
    """A process has one directive and one count of steps, and so at most one of these."""

    _current: "Follower | None" = None
    _has_pipeline = False

    def __init__(self, device: torch.device) -> None:
        self._device, self._world = device, id(dist.group.WORLD)
        self._router = router.Router(device)
        self.rebalancing: Rebalancing | None = None
        """While there is one, it begins and ends the steps. Otherwise the optimizer does."""
        self._agreement = Agreement("data-parallel", self._check, self._prepare)
        self._place = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
        self._writer, self._run = (
            TelemetryWriter(dist.get_rank(), STEPS_SUFFIX),
            next_run_of_steps(),
        )
        self._unread = deque[_Step](maxlen=_MAX_STEPS_AHEAD)
        self._steps, self._last_ended = 0, TimingEvent(device)
        self._state, self._is_timed = DirectiveState(), False
        self._collectives: CollectivesRecord | None = None

    @classmethod
    def started(cls, device: torch.device) -> "Follower | None":
        """None in a pipeline."""
        if cls._current and cls._current._world != id(dist.group.WORLD):
            cls._stop()
        if not (cls._current or cls._has_pipeline) and dist.is_initialized():
            cls._current = cls(device)
        return cls._current

    @classmethod
    def leave_to_pipeline(cls) -> None:
        cls._has_pipeline = True
        cls._stop()

    @classmethod
    def _stop(cls) -> None:
        if cls._current:
            cls._current._agreement.close()
            cls._current._router.close()
        cls._current = None

    @classmethod
    def at_optimizer_step(cls, device: torch.device) -> None:
        if not count_models() or not (follower := cls.started(device)) or follower.rebalancing:
            return
        # A probe that runs now is reported at once, with the step that has just ended.
        step = follower._ended([]) if follower._steps else None
        follower.begin_step()
        if step:
            follower._report(step)

    def begin_step(self) -> None:
        self._router.begin_step()
        self._agreement.next_step()
        waits = HeartbeatSender.current and HeartbeatSender.current.waits
        self._steps += 1
        self._state, self._is_timed = self._agreement.state, bool(waits and waits.timing)
        self._collectives = self._router.record

    def end_step(self, trace: Trace) -> None:
        self._report(self._ended([trace]))

    def _ended(self, traces: list[Trace]) -> _Step:
        began, self._last_ended = self._last_ended, TimingEvent(self._device)
        traces += filter(None, [self._router.end_step(self._is_timed)])
        fields = {
            "step": self._steps - 1,
            "directive": self._state,
            "collectives": self._collectives,
        }
        return _Step(began, self._last_ended, traces, fields)

    def _report(self, step: _Step) -> None:
        """A step is written once the device has caught up with it."""
        if (then := step.fields["collectives"]) and (now := self._collectives):
            step.fields["collectives"] = then.with_probe_of(now)
        self._unread.append(step)
        while self._unread and self._unread[0].reached:
            self._writer.write(partial(self._line, self._unread.popleft()))

    def _line(self, step: _Step) -> bytes:
        fields: dict[str, Any] = step.fields | self._place
        for trace in step.traces:
            fields |= trace.fields(step.began)
        step_ms = max(0.001, round(step.ended.ms_since(step.began), 3))
        return StepRecord(
            capabilities=CAPABILITIES, run=self._run, step_ms=step_ms, **fields
        ).encode()

    def _check(self, directive: Directive) -> None:
        if directive.pipeline_order is not None or directive.delegated_links:
            raise DirectiveError("unfit: this job has no pipeline")
        directive.check_asks_only(*router.INSTRUCTIONS, *["slow_ranks"] * bool(self.rebalancing))
        self._router.check(directive)
        if self.rebalancing:
            self.rebalancing.check(directive)

    def _prepare(self, directive: Directive, ballot: Ballot) -> Change:
        shares = self.rebalancing.prepare(directive, ballot) if self.rebalancing else None
        routes = self._router.prepare(directive, ballot)

        def apply() -> None:
            routes.apply()
            if shares:
                shares.apply()

        return Change(apply, routes.discard)
