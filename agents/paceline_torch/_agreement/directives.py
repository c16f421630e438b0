"""How all ranks come to follow a directive at one step, or none does.

It is a two-phase commit. In the background, rank 0 shares the directive, and every rank checks it
and prepares for it. Rank 0 then names a step. The ranks meet at its start, and switch only if all
have come. A rank that has left, skipped a step or lost Paceline costs the others a short wait, and
the directive is refused. Until there is a directive, the training thread waits for nothing.
"""

import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Protocol

import torch.distributed as dist

from paceline.pipeline import PlanError
from paceline.wire.channels import ATTEMPT_ENV, JOB_UID_ENV
from paceline.wire.directive import MAX_DIRECTIVE_BYTES, Directive, DirectiveError
from paceline.wire.records import DirectiveState, Position, Refusal
from paceline_torch._agreement.ballot import ABSENT, YES, Ballot
from paceline_torch._agreement.polling import background_period_s
from paceline_torch._agreement.run import Ended, Run
from paceline_torch._agreement.sweeper import Sweeper
from paceline_torch._failsafe import guarded, is_on

log = logging.getLogger("paceline")

PREPARED = "prepared"
"""The vote on whether all ranks are ready. Its first objection is the one reported."""
NOT_NOW = "uneven: the ranks are not at the same step"
"""The objection to a switch after which the ranks try a later step."""

_IDLE_PERIOD_S = 0.25
_EXIT_GRACE_S = 5.0
# At the named step, a rank waits for the others for two steps' time, within these limits.
_LEAST_WAIT_S, _MOST_WAIT_S = 2.0, 60.0
_MOST_TRIES, _MOST_WAITS_IN_VAIN = 12, 2
_HARMLESS_WAIT_S = 0.05


class Change(NamedTuple):
    """A directive made ready. Exactly one of `apply` and `discard` is called."""

    apply: Callable[[], None]
    discard: Callable[[], None] = lambda: None
    objection: Callable[[], str] = lambda: ""
    """Asked on the training thread, just before the ranks switch."""
    steps_of_notice: int = 0
    """How many whole steps must run between preparing and switching."""


class Directed(Protocol):
    """What follows directives. Both methods run in a thread, and object by raising an error.

    The error is a DirectiveError or a PlanError.
    """

    def check(self, directive: Directive) -> None: ...

    def prepare(self, directive: Directive, ballot: Ballot) -> Change:
        """It runs on all ranks at once, when all have checked. It must not affect training."""


@dataclass
class _Switch:
    """A change that is due at the first step from `step` on."""

    step: int
    key: str
    directive: Directive
    change: Change
    voted: threading.Event = field(default_factory=threading.Event)


class Agreement:
    def __init__(
        self,
        name: str,
        run: Run,
        file: Path | None,
        directed: Directed,
        when_idle: Callable[[], None] = lambda: None,
    ) -> None:
        """It involves no other rank until it is started.

        Args:
            name: The same on all ranks.
            file: Where rank 0 finds the directives.
            when_idle: Runs in the agreement's thread, between directives.
        """
        self.state = DirectiveState()
        self._name = name
        self._run = run
        self._file = file
        self._directed = directed
        self._when_idle = when_idle
        self._last_text = b""
        self._began_at = deque[float](maxlen=3)
        self._thread = threading.Thread(target=self._serve, name="paceline-agreement", daemon=True)

        self._number = 0
        """Of the directive under discussion. Each has a ballot of its own."""
        self._ballot = Ballot(name, str(self._number), run, self._thread)
        self._questions = Ballot(name, "since-0", run)
        """For `all_ranks_say`, until the next switch."""
        self._spent_keys: list[str] = []
        """Those of the questions before the last switch."""
        self._sweeper = Sweeper(name, run)

        self._lock = threading.Lock()
        self._next_step = 0
        """The first step that has not begun."""
        self._switch: _Switch | None = None

    def start(self) -> None:
        if self._run.has_store and not self._thread.ident:
            self._thread.start()

    def begin_step(self, step: int, positions: tuple[Position, ...]) -> None:
        """Applies the change on which all ranks have agreed for this step, if there is one.

        Args:
            positions: Where the step before has ended.
        """
        self._began_at.append(time.monotonic())
        with self._lock:
            self._next_step = step + 1
            switch = self._switch
            if not switch or switch.step > step:
                return
            self._switch = None
        try:
            with suppress(Ended):
                if self._vote_to_switch(switch, step, positions) == YES:
                    self._begin_new_questions(switch.directive.generation)
                    switch.change.apply()
                    self.state = switch.directive.in_force_from(step, self.state)
        finally:
            switch.voted.set()

    def all_ranks_say(self, key: str) -> bool:
        """Whether all ranks call this with the same key, within about two steps' time."""
        try:
            return self._questions.vote(key, limit_s=self._patience_s()) == YES
        except (Ended, dist.DistError):
            return False

    def join(self) -> None:
        """Call it once the run has ended. A thread that is in torch at exit aborts the process."""
        if self._thread.is_alive():
            self._thread.join(_EXIT_GRACE_S)

    def _vote_to_switch(self, switch: _Switch, step: int, positions: tuple[Position, ...]) -> str:
        """Equal numbers are not enough: on CUDA, hosts that are a step apart could both come."""
        ballot = self._ballot
        places = {"step": step} | {f"in {group}": count for group, count in positions}
        is_even = all(
            ballot.decide(f"{switch.key}/{name}", str(own)) == str(own)
            for name, own in places.items()
        )
        objection = switch.change.objection() if is_even else NOT_NOW
        return ballot.vote(switch.key, objection, self._patience_s())

    def _begin_new_questions(self, generation: int) -> None:
        """All ranks have met, so none can still come to a question that was asked before."""
        self._spent_keys += self._questions.written_keys()
        self._questions = Ballot(self._name, f"since-{generation}", self._run)

    def _patience_s(self) -> float:
        return min(_LEAST_WAIT_S + 2 * self._step_s(), _MOST_WAIT_S)

    def _step_s(self) -> float:
        return min((b - a for a, b in pairwise(self._began_at.copy())), default=_IDLE_PERIOD_S)

    @guarded
    def _serve(self) -> None:
        run = self._run
        try:
            while is_on() and not run.ended.is_set():
                self._when_idle()
                self._sweeper.sweep()
                if text := self._share_news() if run.rank == 0 else self._ballot.read("directive"):
                    self._settle(text)
                    self._begin_new_ballot()
                else:
                    pause_s = min(self._step_s(), _IDLE_PERIOD_S)
                    run.ended.wait(max(pause_s, 4 * background_period_s(run.ranks)))
        except (Ended, dist.DistError) as error:  # the store goes when the job ends
            log.debug("No longer following directives: %r", error)

    def _begin_new_ballot(self) -> None:
        self._sweeper.leave(self._number, self._ballot.written_keys() + self._spent_keys)
        self._spent_keys = []
        self._number += 1
        self._ballot = Ballot(self._name, str(self._number), self._run, self._thread)

    def _share_news(self) -> str | None:
        """The pod's annotation, as the kubelet projects it, if it has changed."""
        if not self._file:
            return None
        try:
            # Opened anew each time, because the kubelet swaps a link.
            with self._file.open("rb") as file:
                data = file.read(MAX_DIRECTIVE_BYTES + 1).strip()
        except OSError:
            return None
        is_news = data and data != self._last_text
        self._last_text = data
        if not is_news:
            return None
        text = data.decode(errors="replace")
        self._ballot.write("directive", text)
        return text

    def _settle(self, text: str) -> None:
        directive, objection = None, ""
        try:
            directive = Directive.decode(text)
            self._check_address(directive)
            self._directed.check(directive)
        except (DirectiveError, PlanError) as error:
            objection = str(error)

        outcome = self._ballot.vote("checked", objection)
        if outcome == YES and directive:
            outcome = self._prepare_and_switch(directive)
        if outcome != YES:
            log.warning("Refused a directive (%s). Training goes on.", outcome)
            remediation = directive.remediation if directive else ""
            refusal = Refusal(reason=outcome, remediation=remediation)
            self.state = replace(self.state, refusal=refusal)

    def _check_address(self, directive: Directive) -> None:
        # A pod that another operator runs is told neither. Its annotation is its own all the same.
        if os.environ.get(JOB_UID_ENV) not in (None, directive.job_uid):
            raise DirectiveError("stale: it is meant for another job")
        if os.environ.get(ATTEMPT_ENV) not in (None, str(directive.attempt)):
            raise DirectiveError(f"stale: it is meant for attempt {directive.attempt}")
        if directive.generation <= self.state.generation:
            raise DirectiveError(
                f"stale: generation {directive.generation} is not after {self.state.generation}"
            )

    def _prepare_and_switch(self, directive: Directive) -> str:
        try:
            change = self._directed.prepare(directive, self._ballot)
        except (DirectiveError, PlanError) as error:
            return self._ballot.vote(PREPARED, str(error))
        outcome = ""
        try:
            prepared = self._ballot.vote(PREPARED)
            outcome = self._find_a_step(directive, change) if prepared == YES else prepared
            return outcome
        finally:
            if outcome != YES and self.state.generation != directive.generation:
                change.discard()

    def _find_a_step(self, directive: Directive, change: Change) -> str:
        """A step that some rank has already begun is given up at no cost, for a later one."""
        ballot, waits_in_vain = self._ballot, 0
        for attempt in range(_MOST_TRIES):
            if ballot.rank == 0:
                margin = max(change.steps_of_notice, (self._steps_to_hear() + 1) * 2**attempt - 1)
                ballot.write(f"step/{attempt}", str(self._next_step + margin))
            step = int(ballot.poll(f"step/{attempt}", math.inf) or 0)
            outcome = self._await_switch(_Switch(step, f"met/{attempt}", directive, change))
            if outcome.startswith(ABSENT):
                waits_in_vain += 1
                if waits_in_vain == _MOST_WAITS_IN_VAIN:
                    break
            elif outcome != NOT_NOW:
                break
        return outcome

    def _steps_to_hear(self) -> int:
        """How many steps pass until all ranks have heard which step is named.

        A rank that hears of it too late keeps the others waiting there until it does.
        """
        hearing_s = 2 * background_period_s(self._run.ranks)
        return math.ceil(hearing_s / self._step_s()) if hearing_s > _HARMLESS_WAIT_S else 0

    def _await_switch(self, switch: _Switch) -> str:
        with self._lock:
            is_late = self._next_step > switch.step
            self._switch = None if is_late else switch
        if is_late:
            return self._ballot.decide(switch.key, NOT_NOW)
        try:
            return self._ballot.poll(switch.key, math.inf) or NOT_NOW
        finally:
            with self._lock:
                has_come = self._switch is None
                self._switch = None
            if has_come:
                switch.voted.wait()
