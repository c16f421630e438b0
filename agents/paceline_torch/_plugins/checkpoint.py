"""Has all ranks save a checkpoint at one step, when the operator asks for one."""

import logging
from collections.abc import Callable
from functools import partial

import torch.distributed as dist

from paceline.wire.channels import CHECKPOINT_FILE
from paceline.wire.records import MAX_TEXT_LENGTH, Checkpoint
from paceline_torch._agreement.directives import Agreement, Change
from paceline_torch._heartbeat import HeartbeatSender

log = logging.getLogger("paceline")


class Checkpointer:
    def __init__(self, save: Callable[[], object]) -> None:
        if not dist.is_initialized():
            raise RuntimeError("call init_process_group() before observe(checkpoint=...)")
        self._save, self._step = save, 0
        self._agreement = Agreement(
            "checkpoint",
            check=lambda _: None,
            prepare=lambda request, _: Change(partial(self._answer, request.remediation)),
            file_name=CHECKPOINT_FILE,
        )
        self.close = self._agreement.close
        HeartbeatSender.checkpoint = Checkpoint()

    def after_step(self, step: int) -> None:
        self._step = step
        self._agreement.next_step()
        if refusal := self._agreement.state.refusal:
            HeartbeatSender.checkpoint = Checkpoint(
                request=refusal.remediation, error=refusal.reason
            )

    def _answer(self, request: str) -> None:
        error = ""
        try:
            self._save()
        except Exception as failure:
            # The job did not ask for this checkpoint, and must not die of it.
            log.exception("The checkpoint that Paceline asked for has failed")
            error = f"{type(failure).__name__}: {failure}"[:MAX_TEXT_LENGTH]
        HeartbeatSender.checkpoint = Checkpoint(request=request, after_step=self._step, error=error)
