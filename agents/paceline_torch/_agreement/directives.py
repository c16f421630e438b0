"""How all ranks come to follow a directive at one step, or none does.

It is a two-phase commit. In the background, rank 0 shares the directive, and every rank checks it
and prepares for it. Rank 0 then names a step. The ranks meet at its start, and switch only if all
have come. A rank that has left, skipped a step or lost Paceline costs the others a short wait, and
the directive is refused. Until there is a directive, the training thread waits for nothing.
"""

import atexit
import logging
import math
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from paceline.pipeline import PlanError
from paceline.wire.channels import ATTEMPT_ENV, DIRECTIVE_FILE_ENV, JOB_UID_ENV
from paceline.wire.directive import MAX_DIRECTIVE_BYTES, Directive, DirectiveError
from paceline.wire.records import DirectiveState, Refusal
from paceline_torch._agreement.ballot import YES, Ballot, Ended
from paceline_torch._failsafe import guarded, is_on

log = logging.getLogger("paceline")

PREPARED = "prepared"
"""The vote on whether all ranks are ready. Its first objection is the one reported."""

_IDLE_PERIOD_S, _EXIT_GRACE_S = 0.25, 5.0
# At the named step, a rank waits for the others for two steps' time, within these limits.
_LEAST_WAIT_S, _MOST_WAIT_S = 2.0, 60.0
_MOST_TRIES, _MOST_WAITS_IN_VAIN = 12, 2
_LATE = "uneven: the ranks are not at the same step"

_namesakes = Counter[str]()


class Change(NamedTuple):
    """A directive made ready. Exactly one of the two is called."""

    apply: Callable[[], None]
    discard: Callable[[], None] = lambda: None


@dataclass
class _Appointment:
    step: int
    key: str
    directive: Directive
    change: Change
    kept: threading.Event = field(default_factory=threading.Event)


class Agreement:
    def __init__(
        self,
        name: str,
        check: Callable[[Directive], None],
        prepare: Callable[[Directive, Ballot], Change],
        file_name: str | None = None,
    ) -> None:
        """It involves no other rank yet.

        Args:
            name: The same on all ranks. Agreements of one name pair up in the order of creation.
            check: Raises DirectiveError or PlanError, to object.
            prepare: Runs once all ranks have checked, and may object too. Both run in a thread.
            file_name: Another file to follow, beside the usual one.
        """
        self.state = DirectiveState()
        self._check, self._prepare = check, prepare
        file = os.environ.get(DIRECTIVE_FILE_ENV)
        self._path = file and (Path(file).with_name(file_name) if file_name else Path(file))
        self._last_text = b""

        self._lock, self._closed = threading.Lock(), threading.Event()
        self._steps_begun, self._began_at = 0, deque[float](maxlen=3)
        self._appointment: _Appointment | None = None
        _namesakes[name] += 1
        self._ballot = Ballot(f"{name}/{_namesakes[name]}", self._closed)
        self._thread = threading.Thread(target=self._serve, name="paceline-agreement", daemon=True)

    def next_step(self) -> None:
        """A step begins. If all ranks have agreed on a change for it, that is applied."""
        self._began_at.append(time.monotonic())
        with self._lock:
            step, due, self._steps_begun = (
                self._steps_begun,
                self._appointment,
                self._steps_begun + 1,
            )
        if not step:
            atexit.register(self._join)
            self._thread.start()
        if due and due.step == step:
            try:
                limit_s = min(_LEAST_WAIT_S + 2 * self._step_s(), _MOST_WAIT_S)
                if self._ballot.vote(due.key, limit_s=limit_s) == YES:
                    due.change.apply()
                    self.state = due.directive.in_force_from(step, self.state)
            finally:
                due.kept.set()

    def close(self) -> None:
        self._closed.set()

    def _join(self) -> None:
        # A thread that comes back from torch while the interpreter shuts down aborts the process.
        self.close()
        self._thread.join(_EXIT_GRACE_S)

    def _step_s(self) -> float:
        return min((b - a for a, b in pairwise(self._began_at.copy())), default=_IDLE_PERIOD_S)

    @guarded
    def _serve(self) -> None:
        ballot = self._ballot
        try:
            while is_on():
                if text := self._share_news() if ballot.rank == 0 else ballot.read("directive"):
                    self._settle(text)
                    ballot.number += 1
                elif self._closed.wait(
                    max(min(self._step_s(), _IDLE_PERIOD_S), 4 * ballot.period_s)
                ):
                    break
        except (Ended, dist.DistError) as error:  # the store goes when the job ends
            log.debug("No longer following directives: %r", error)
        finally:
            atexit.unregister(self._join)

    def _share_news(self) -> str | None:
        """The pod's annotation, as the kubelet projects it, if it has changed."""
        if not self._path:
            return None
        try:
            # Opened anew each time, because the kubelet swaps a link.
            with self._path.open("rb") as file:
                data = file.read(MAX_DIRECTIVE_BYTES + 1).strip()
        except OSError:
            return None
        last, self._last_text = self._last_text, data
        if not data or data == last:
            return None
        self._ballot.write("directive", text := data.decode(errors="replace"))
        return text

    def _settle(self, text: str) -> None:
        ballot, directive, change, objection = self._ballot, None, None, ""
        try:
            directive = Directive.decode(text)
            self._check_address(directive)
            self._check(directive)
        except (DirectiveError, PlanError) as error:
            objection = str(error)

        if (outcome := ballot.vote("checked", objection)) == YES and directive:
            try:
                change = self._prepare(directive, ballot)
            except (DirectiveError, PlanError) as error:
                objection = str(error)
            if (outcome := ballot.vote(PREPARED, objection)) == YES and change:
                outcome = self._switch(directive, change)

        if outcome != YES:
            if change:
                change.discard()
            log.warning("Refused a directive (%s). Training goes on.", outcome)
            refusal = Refusal(
                reason=outcome, remediation=directive.remediation if directive else ""
            )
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

    def _switch(self, directive: Directive, change: Change) -> str:
        """A step that some rank has already begun is given up at no cost, for a later one."""
        ballot, waits_in_vain = self._ballot, 0
        for attempt in range(_MOST_TRIES):
            if ballot.rank == 0:
                ballot.write(f"step/{attempt}", str(self._steps_begun + 2**attempt - 1))
            step = int(ballot.poll(f"step/{attempt}", math.inf) or 0)
            appointment = _Appointment(step, f"met/{attempt}", directive, change)
            outcome = self._keep(appointment)
            waits_in_vain += outcome != _LATE
            if outcome == YES or waits_in_vain == _MOST_WAITS_IN_VAIN:
                break
        return outcome

    def _keep(self, appointment: _Appointment) -> str:
        with self._lock:
            late, self._appointment = self._steps_begun > appointment.step, appointment
        if late:
            return self._ballot.decide(appointment.key, _LATE)
        outcome = self._ballot.poll(appointment.key, math.inf)
        with self._lock:
            came, self._appointment = self._steps_begun > appointment.step, None
        if came:
            appointment.kept.wait()
        return outcome or _LATE
