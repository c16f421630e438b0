"""One rank's part in a pipeline whose plan can change between steps."""

import itertools
import logging
import os
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage

from paceline.pipeline import Problem, plan
from paceline.wire.channels import DIRECTIVE_FILE_ENV
from paceline.wire.directive import Directive
from paceline.wire.records import MAX_MICROBATCHES, MAX_STAGES, DirectiveState, Refusal, StageRecord
from paceline_torch import _adapter
from paceline_torch._agreement import Agreement, DirectiveFile, Judge
from paceline_torch._executor import Executor
from paceline_torch._telemetry import stage_record
from paceline_torch._transport import GlooTransport

log = logging.getLogger("paceline")

# The user's own group notices a lost peer. This one must outlast any pause that theirs allows.
_AGREEMENT_TIMEOUT = timedelta(days=1)
# Far from any tag that the user's code is likely to use. All ranks draw from it in step.
_tags = itertools.count(0x7ACE_0000)


class CannotReplan(Exception):
    """Raised on all ranks of a pipeline, or on none."""


class ReplannablePipeline:
    def __init__(self, stage: PipelineStage, microbatches: int, max_activations: int) -> None:
        """A collective call."""
        group = stage.group or dist.group.WORLD
        assert group is not None, "a stage cannot be built without a process group"
        if reason := _shared_misfit(stage, group, microbatches):
            raise CannotReplan(reason)

        # The rest can differ from rank to rank, and ranks that decided apart would deadlock.
        control = dist.new_group(backend="gloo", timeout=_AGREEMENT_TIMEOUT)
        directive_file = os.environ.get(DIRECTIVE_FILE_ENV)
        facts = stage.stage_index, max_activations, _adapter.misfit(stage), bool(directive_file)
        everyone = [facts] * control.size()
        dist.all_gather_object(everyone, facts, group=control)
        *_, directed = everyone[0]
        _, caps, misfits, _ = zip(*sorted(everyone), strict=True)
        if reason := next(filter(None, misfits), None):
            raise CannotReplan(reason)

        self._group, self._index = group, stage.stage_index
        self._shape = Problem.even(microbatches, caps)
        self._order = self._own_order = plan(self._shape)
        news = DirectiveFile(Path(directive_file)).news if directive_file else bytes
        self._agreement = Agreement(control, news, Judge(self._shape)) if directed else None
        self.directive = DirectiveState()

    def connect(self) -> None:
        """Open the links to both neighbours afresh. All ranks must do so before the same step."""
        tag = next(_tags)
        upstream, downstream = (
            GlooTransport(self._group, peer, tag) if 0 <= peer < self._shape.stages else None
            for peer in (self._index - 1, self._index + 1)
        )
        self._executor = Executor(upstream, downstream)

    def run(self, step: int, operations: _adapter.StageOperations) -> StageRecord:
        match self._agreement and self._agreement.next_step():
            case Directive(generation=generation, pipeline_order=order):
                self._order = order or self._own_order
                self.directive = DirectiveState(generation=generation, since_step=step)
                log.info("Step %d: switching to %s plan.", step, "a new" if order else "our own")
            case Refusal() as refusal:
                self.directive = replace(self.directive, refusal=refusal)
                log.warning("Refused a directive (%s). Training goes on.", refusal.reason)
        trace = self._executor.run(operations, self._order[self._index])
        return stage_record(trace, self._index, self._shape, self._order, self._own_order)


def _shared_misfit(stage: PipelineStage, group: dist.ProcessGroup, microbatches: int) -> str | None:
    """The obstacles that every rank of a pipeline sees alike, with no need to ask the others."""
    if str(stage.device).partition(":")[0] != "cpu" or "gloo" not in dist.get_backend_config(group):
        return "only CPU tensors over gloo are supported"
    if stage.num_stages != dist.get_world_size():
        return "a pipeline combined with other parallelism is not supported"
    if not 2 <= stage.num_stages <= MAX_STAGES or microbatches > MAX_MICROBATCHES:
        return f"the limits are 2 to {MAX_STAGES} stages and {MAX_MICROBATCHES} microbatches"
    return None
