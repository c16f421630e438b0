"""Finds out how the job's ranks form pipelines, and whether those can be re-planned."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage

from paceline.pipeline import Problem
from paceline.wire.channels import DIRECTIVE_FILE_ENV
from paceline.wire.records import MAX_MICROBATCHES, MAX_STAGES
from paceline_torch import _adapter
from paceline_torch._adapter_c10d import from_every_rank, timeout_of

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}


class CannotReplan(Exception):
    """Raised on all ranks, or on none."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    shape: Problem
    """One for all replicas, which run one plan and so stay in step."""
    replicas: tuple[tuple[int, ...], ...]
    """Each pipeline's global ranks, by stage."""
    replica: int
    stage: int
    group: dist.ProcessGroup
    device: torch.device
    timeout: timedelta
    """How long the user's own group waits for a peer."""
    directed: bool
    """Whether rank 0 has a directive to read."""

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.replicas[self.replica]

    @property
    def senders(self) -> set[int]:
        """The ranks that have a later stage. Each stands for the link to it."""
        return {rank for ranks in self.replicas for rank in ranks[:-1]}


class _Facts(NamedTuple):
    ranks: tuple[int, ...]
    shape: tuple[int, int, str]
    max_activations: int
    misfit: str | None
    directed: bool


def survey(stage: PipelineStage, microbatches: int, max_activations: int) -> Layout:
    """A collective call, since ranks that decided apart would deadlock."""
    group, device = stage.group or dist.group.WORLD, torch.device(stage.device)
    assert group is not None, "a stage cannot be built without a process group"
    own = _Facts(
        ranks=tuple(dist.get_process_group_ranks(group)),
        shape=(stage.num_stages, microbatches, device.type),
        max_activations=max_activations,
        misfit=_adapter.misfit(stage) or _misfit(stage, group, device, microbatches),
        directed=bool(os.environ.get(DIRECTIVE_FILE_ENV)),
    )
    everyone = from_every_rank(own, device)
    if reason := next((facts.misfit for facts in everyone if facts.misfit), None):
        raise CannotReplan(reason)
    if any(facts.shape != own.shape for facts in everyone):
        raise CannotReplan("the ranks differ in stages, microbatches or kind of device")
    replicas = tuple(sorted({facts.ranks for facts in everyone}))
    caps = [
        min(everyone[rank].max_activations for rank in each) for each in zip(*replicas, strict=True)
    ]
    return Layout(
        shape=Problem.even(microbatches, caps),
        replicas=replicas,
        replica=replicas.index(own.ranks),
        stage=stage.stage_index,
        group=group,
        device=device,
        timeout=timeout_of(group, device),
        directed=everyone[0].directed,
    )


def _misfit(
    stage: PipelineStage, group: dist.ProcessGroup, device: torch.device, microbatches: int
) -> str | None:
    if f"{device.type}:{BACKENDS.get(device.type)}" not in dist.get_backend_config(group):
        return "only CPU tensors over gloo, and CUDA tensors over NCCL, are supported"
    if (stage.num_stages, stage.stage_index) != (group.size(), group.rank()):
        return "each rank of a pipeline's group must hold one stage, in order"
    if not 2 <= stage.num_stages <= MAX_STAGES or microbatches > MAX_MICROBATCHES:
        return f"the limits are 2 to {MAX_STAGES} stages and {MAX_MICROBATCHES} microbatches"
    return None
