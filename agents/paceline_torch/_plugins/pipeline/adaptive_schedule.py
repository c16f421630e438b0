"""AdaptiveSchedule, by which a script lets its pipeline be re-planned, or caps its memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from paceline_torch._c10d import from_every_rank
from paceline_torch._failsafe import guarded
from paceline_torch._observe import turn_on
from paceline_torch._plugins.pipeline.adoption import stated_cap, watching
from paceline_torch._plugins.pipeline.schedules import overridden


class AdaptiveSchedule(Schedule1F1B):
    """torch's `Schedule1F1B`, which Paceline can re-plan even if the job is not instrumented.

    It takes the same arguments, and gives the same losses and gradients. All ranks must build it
    at the same point. Outside a TrainingJob it simply trains. Where it cannot re-plan, it says
    why in the log and in the job's status.

    Args:
        max_activations: The most microbatches whose activations this stage may hold at once.
            The default, `num_stages - stage_index`, is what 1F1B holds. Hiding a slow link takes
            more, so give as many as fit in memory. Stages may differ.
    """

    def __init__(
        self,
        stage: PipelineStage,
        n_microbatches: int,
        loss_fn: Callable[..., torch.Tensor] | None = None,
        *args: Any,
        max_activations: int | None = None,
        **kwargs: Any,
    ) -> None:
        if max_activations is None:
            max_activations = max(stage.num_stages - stage.stage_index, guarded(stated_cap)() or 0)
        if not isinstance(max_activations, int) or max_activations < 1:
            raise ValueError(
                f"max_activations must be a whole number from 1, not {max_activations!r}"
            )
        super().__init__(stage, n_microbatches, loss_fn, *args, **kwargs)
        turn_on()
        # A cap below what 1F1B holds shortens the warm-up of every later stage too.
        self._caps = tuple(
            from_every_rank(max_activations, torch.device(stage.device), stage.group)
        )

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Run one batch, exactly as `Schedule1F1B.step` does."""
        with self._heeding_no_sync(), watching(self, self._caps):
            return super().step(*args, **kwargs)

    def _heeding_no_sync(self) -> AbstractContextManager[None]:
        """torch's schedules have DDP reduce after the last microbatch, even under `no_sync()`."""
        if getattr(self._stage.submod, "require_backward_grad_sync", True):
            return nullcontext()
        backward = self._stage.backward_one_chunk

        def never_last(*args: Any, **kwargs: Any) -> None:
            backward(*args, **kwargs | {"last_backward": False})

        return overridden(self._stage, {"backward_one_chunk": never_last})
