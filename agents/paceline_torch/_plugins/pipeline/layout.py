"""Reads a pipeline's shape from one rank's schedule, since another rank may lack Paceline."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import torch
import torch.distributed as dist

from paceline.pipeline import Order, Problem, one_f_one_b, placement_of
from paceline.wire.records import MAX_MICROBATCHES, MAX_STAGES
from paceline_torch._plugins.pipeline import schedules
from paceline_torch._plugins.pipeline.schedules import CannotAdopt

_BACKENDS = {"cpu": "gloo", "cuda": "nccl"}


@dataclass(frozen=True, kw_only=True)
class Layout:
    shape: Problem
    """With no caps: each rank knows only its own."""
    own_order: Order
    split: bool
    """Whether the job's own order splits backward passes. No plan does otherwise."""
    ranks: tuple[int, ...]
    """The pipeline's global ranks."""
    index: int
    """This rank's place among them."""
    device: torch.device

    @property
    def stages(self) -> list[int]:
        return self.shape.stages_on(self.index)

    @property
    def neighbours(self) -> dict[int, int]:
        """For each of this rank's links, the place of the rank at its other end."""
        ends = map(self.shape.link_ends, range(len(self.shape.link_delay_ms)))
        return {a: a + b - self.index for a, b in ends if self.index in (a, b)}


def read_layout(schedule: Any) -> Layout:
    """Raises CannotAdopt."""
    schedules.check_adoptable(schedule)
    stages, microbatches = schedules.stages_of(schedule), schedules.microbatches_of(schedule)
    group, device = group_of(schedule), schedules.device_of(schedule)
    count, size = stages[0].num_stages, group.size()
    if f"{device.type}:{_BACKENDS.get(device.type)}" not in dist.get_backend_config(group):
        raise CannotAdopt("only CPU tensors over gloo, and CUDA tensors over NCCL, are supported")
    if size < 2 or count > MAX_STAGES or microbatches * -(-count // size) > MAX_MICROBATCHES:
        raise CannotAdopt(
            f"the limits are 2 ranks to {MAX_STAGES} stages, and {MAX_MICROBATCHES} forward "
            "passes on a rank in a step"
        )

    uncapped = [microbatches * count] * size
    order, split = schedules.read_order(schedule) or (
        one_f_one_b(Problem.even(microbatches, uncapped)),
        False,
    )
    try:
        placement = placement_of(order)
    except ValueError as error:
        raise CannotAdopt(error) from None
    held = {stage for stage, rank in enumerate(placement) if rank == group.rank()}
    if len(placement) != count or held != {stage.stage_index for stage in stages}:
        raise CannotAdopt("its stages are not on the ranks of its group, in order")
    return Layout(
        shape=Problem.even(microbatches, uncapped, placement),
        own_order=order,
        split=split,
        ranks=tuple(dist.get_process_group_ranks(group)),
        index=group.rank(),
        device=device,
    )


def within_caps(layout: Layout, caps: tuple[int, ...]) -> Layout:
    """1F1B, with its warm-up cut short where a cap is below what it holds."""
    return replace(layout, own_order=one_f_one_b(replace(layout.shape, max_activations=caps)))


def group_of(schedule: Any) -> dist.ProcessGroup:
    group: dist.ProcessGroup | None = schedules.stages_of(schedule)[0].group or dist.group.WORLD
    assert group, "a stage cannot be built without a process group"
    return group


def stages_share_weights(schedule: Any) -> bool:
    """Their gradients would be summed and scaled in another sequence under another order."""
    modules = (stage.submod for stage in schedules.stages_of(schedule))
    weights = [
        {id(weight) for weight in module.parameters() if weight.requires_grad} for module in modules
    ]
    return any(one & other for one, other in combinations(weights, 2))
