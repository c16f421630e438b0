"""Has all ranks save a checkpoint at one step, when the operator asks for one."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from paceline.wire.directive import Directive, DirectiveError
from paceline.wire.records import MAX_TEXT_LENGTH, Checkpoint, Position
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.directives import Agreement, Change
from paceline_torch._agreement.run import Run
from paceline_torch._heartbeat import HeartbeatSender

log = logging.getLogger("paceline")


class Checkpointer:
    """It agrees apart from the remedies, which switch before a step's update. It saves after it."""

    def __init__(self, run: Run, requests: Path | None, heartbeats: HeartbeatSender) -> None:
        self.agreement = Agreement("checkpoint", run, requests, self)
        self._is_distributed = run.is_distributed
        self._heartbeats = heartbeats
        self._save: Callable[[], object] | None = None
        self._last_step = 0

    def save_with(self, save: Callable[[], object] | None) -> None:
        """None withdraws the job's offer to save."""
        self._save = save if self._is_distributed else None
        self._heartbeats.checkpoint = Checkpoint() if self._save else None

    def after_last_update(self, steps_done: int, positions: tuple[Position, ...]) -> None:
        if not self._save:
            return
        self._last_step = steps_done - 1
        self.agreement.start()
        self.agreement.begin_step(steps_done, positions)
        if refusal := self.agreement.state.refusal:
            answer = Checkpoint(request=refusal.remediation, error=refusal.reason)
            self._heartbeats.checkpoint = answer

    def check(self, directive: Directive) -> None:
        if not self._save:
            raise DirectiveError("unfit: the job no longer offers to save a checkpoint")

    def prepare(self, directive: Directive, ballot: Ballot) -> Change:
        return Change(partial(self._answer, directive.remediation))

    def _answer(self, request: str) -> None:
        assert self._save, "no request is answered without it"
        error = ""
        try:
            self._save()
        except Exception as failure:
            # The job did not ask for this checkpoint, and must not die of it.
            log.exception("The checkpoint that Paceline asked for has failed")
            error = f"{type(failure).__name__}: {failure}"[:MAX_TEXT_LENGTH]
        answer = Checkpoint(request=request, after_step=self._last_step, error=error)
        self._heartbeats.checkpoint = answer
