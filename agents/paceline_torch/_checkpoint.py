"""Has all ranks save a checkpoint at one step, when the operator asks for one."""

import logging
from collections.abc import Callable

import torch
import torch.distributed as dist

from paceline.wire.channels import CHECKPOINT_FILE
from paceline.wire.directive import Directive
from paceline.wire.records import MAX_TEXT_LENGTH, Checkpoint
from paceline_torch._agreement import Agreement
from paceline_torch._heart import Heart

log = logging.getLogger("paceline")

_AGREEMENT_TIMEOUT_S = 1800


class Checkpointer:
    def __init__(self, save: Callable[[], object]) -> None:
        """A collective call."""
        if not dist.is_initialized():
            raise RuntimeError("call init_process_group() before observe(checkpoint=...)")
        self._save, self._step = save, 0
        self._agreement = Agreement[Directive](
            check=lambda _: None, prepare=lambda _, request: request, file_name=CHECKPOINT_FILE
        )
        Heart.checkpoint = Checkpoint()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def on_step(self, *_: object) -> None:
        if isinstance(request := self._agreement.next_step(_AGREEMENT_TIMEOUT_S), Directive):
            error = self._try_to_save()
            Heart.checkpoint = Checkpoint(
                request=request.remediation, after_step=self._step, error=error[:MAX_TEXT_LENGTH]
            )
        self._step += 1

    def _try_to_save(self) -> str:
        try:
            self._save()
        except Exception as error:
            # The job did not ask for this checkpoint, and must not die of it.
            log.exception("The checkpoint that Paceline asked for has failed")
            return f"{type(error).__name__}: {error}"
        return ""
