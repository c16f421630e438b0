"""AdaptiveSchedule."""

import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage

from paceline.wire.records import DirectiveState
from paceline_torch._adapter import HookedSchedule, StageOperations
from paceline_torch._layout import CannotReplan, survey
from paceline_torch._marks import Mark
from paceline_torch._pipeline import ReplannablePipeline
from paceline_torch._telemetry import Reporter, StageTrace, StepTrace

log = logging.getLogger("paceline")


class AdaptiveSchedule(HookedSchedule):
    """A replacement for `Schedule1F1B` that Paceline can re-plan while the job runs.

    It takes the same arguments, and gives the same losses and gradients. All ranks must build it
    at the same point. Outside a TrainingJob it simply trains. Where it cannot re-plan, it trains
    with torch's 1F1B, and says why in the log and in the job's status.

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
            max_activations = stage.num_stages - stage.stage_index
        if not isinstance(max_activations, int) or max_activations < 1:
            raise ValueError(
                f"max_activations must be a whole number from 1, not {max_activations!r}"
            )
        super().__init__(stage, n_microbatches, loss_fn, *args, **kwargs)

        self._pipeline: ReplannablePipeline | None = None
        cannot_replan = ""
        try:
            cap = min(max_activations, n_microbatches)
            self._pipeline = ReplannablePipeline(survey(stage, n_microbatches, cap))
        except CannotReplan as reason:
            cannot_replan = str(reason)
            log.warning("Training with stock 1F1B, which cannot be re-planned: %s.", reason)

        self._reporter = Reporter(dist.get_rank(), dist.get_world_size(), cannot_replan)
        self._device = torch.device(stage.device)
        self._steps_done = 0
        self._last_step_ended: Mark | None = None
        self._trace: StageTrace | None = None

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Run one batch, exactly as `Schedule1F1B.step` does."""
        began = self._last_step_ended or Mark(self._device)
        outputs = super().step(*args, **kwargs)
        self._last_step_ended = ended = Mark(self._device)
        if self._training:
            directive = self._pipeline.directive if self._pipeline else DirectiveState()
            self._reporter.report(StepTrace(self._steps_done, began, ended, self._trace, directive))
            self._steps_done += 1
        return outputs

    @property
    def _replaces_loop(self) -> bool:
        return self._pipeline is not None

    def _run_operations(self, operations: StageOperations, new_shapes: bool) -> None:
        assert self._pipeline
        if new_shapes:
            self._pipeline.connect()
        self._trace = self._pipeline.run(self._steps_done, operations)
