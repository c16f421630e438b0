"""All that is needed of torch's private pipelining API. tests/training/test_adoption.py pins it.

torch's own runtime runs every order. Paceline reads a schedule's order, has another one lowered to
the runtime's actions, and stands between the runtime and its transfers.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from inspect import signature
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed import pipelining

from paceline.pipeline import Operation, Order, Problem, actions, spell
from paceline_torch import _patches

Transfers = Callable[[list[Any], Callable[[], list[Any]]], list[Any]]
"""Takes a batch of P2POps, and a call that starts them as torch would. Returns what to wait for."""

_schedules: Any = pipelining.schedules
_NEEDED = (
    "_batch_p2p",
    "_Action",
    "_ComputationType.BACKWARD_INPUT",
    "_ComputationType.REDUCE_GRAD",
    "_PipelineSchedule._compute_loss",
    "_PipelineScheduleRuntime._prepare_schedule_with_comms",
    "_PipelineScheduleRuntime._initialize_stages",
    "Schedule1F1B._initialize_stage",
)
_LETTERS = {"FORWARD": "F", "FULL_BACKWARD": "BW", "BACKWARD_INPUT": "B", "BACKWARD_WEIGHT": "W"}
_LOSS_METHODS = "_maybe_compute_loss", "_maybe_get_loss", "_update_losses"

_transfers: ContextVar[Transfers | None] = ContextVar("transfers", default=None)


class CannotAdopt(Exception):
    """The message says why, for the job's status."""


def stages_of(schedule: Any) -> list[Any]:
    return list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]


def device_of(schedule: Any) -> torch.device:
    """With its number, since other threads would take a bare "cuda" for the first GPU."""
    device = torch.device(stages_of(schedule)[0].device)
    is_bare = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_bare else device


def is_training(schedule: Any) -> bool:
    return bool(schedule._has_backward)


def microbatches_of(schedule: Any) -> int:
    return int(schedule._n_microbatches)


def loaded_order(schedule: Any) -> object:
    """It is another object once the job itself has loaded another order."""
    return getattr(schedule, "pipeline_order_with_comms", None)


def check_adoptable(schedule: Any) -> None:
    for name in _NEEDED:
        owner, _, member = name.rpartition(".")
        if not hasattr(getattr(_schedules, owner, None) if owner else _schedules, member):
            raise CannotAdopt(f"this torch lacks {name}, which re-planning needs; 2.12 has it")
    loops = (_schedules.Schedule1F1B, _schedules._PipelineScheduleRuntime)
    if len({tuple(signature(each._step_microbatches).parameters) for each in loops}) > 1:
        raise CannotAdopt("in this torch, the runtime's loop cannot stand in for 1F1B's")
    loop = getattr(schedule._step_microbatches, "__func__", None)
    if loop not in [each._step_microbatches for each in loops]:
        raise CannotAdopt("it has a loop of its own, which takes no other order")
    if getattr(schedule, "_comp_type_to_function_map", None):
        raise CannotAdopt("it has custom functions, which may depend on its order")
    if not all(isinstance(stage, pipelining.PipelineStage) for stage in stages_of(schedule)):
        raise CannotAdopt("its stages are traced, and not built with PipelineStage(...)")


def read_order(schedule: Any) -> tuple[Order, bool] | None:
    """The order, and whether it splits backward passes. None for 1F1B, whose order is its loop."""
    if not (lowered := getattr(schedule, "pipeline_order_with_comms", None)):
        return None
    kinds = {action.computation_type.name for own in lowered.values() for action in own}
    if "OVERLAP_F_B" in kinds:
        raise CannotAdopt("it overlaps forward and backward passes")
    if {"FULL_BACKWARD", "BACKWARD_INPUT"} <= kinds:
        raise CannotAdopt("it splits only some of its backward passes")
    if "REDUCE_GRAD" not in kinds:
        raise CannotAdopt("it leaves the reduction of gradients to other code")

    def spelled(rank: int) -> str:
        own = [a for a in lowered[rank] if a.computation_type.name in _LETTERS]
        letters = [(a.stage_index, _LETTERS[a.computation_type.name]) for a in own]
        theirs = [a.microbatch_index for a in own for _ in _LETTERS[a.computation_type.name]]
        if theirs != [action.microbatch for action in actions(spell(letters, rank), rank)]:
            raise CannotAdopt("it takes microbatches out of order")
        return spell(letters, rank)

    return tuple(map(spelled, range(len(lowered)))), "BACKWARD_INPUT" in kinds


def lower(
    shape: Problem, order: Order, rank: int, split: bool, early_from: Collection[int]
) -> list[Any]:
    """One rank's actions, with the transfers and FSDP's steps that torch puts between them.

    It works on a runtime of its own, since torch overwrites an order before it has checked it.

    Args:
        early_from: The ranks from which every receive is posted before the step's first transfer.
            Not sooner: a step that fails before it has sent anything may be tried again.
    """
    kind = _schedules._ComputationType
    kinds = {Operation.FORWARD: kind.FORWARD, Operation.BACKWARD: kind.FULL_BACKWARD}
    if split:
        kinds |= {Operation.BACKWARD: kind.BACKWARD_INPUT, Operation.WEIGHT: kind.BACKWARD_WEIGHT}
    compute = {
        holder: [
            _schedules._Action(stage, kinds[operation], microbatch)
            for stage, operation, microbatch in actions(operations, holder)
            if operation in kinds
        ]
        for holder, operations in enumerate(order)
    }
    stand_in = SimpleNamespace(num_stages=shape.stages, group_size=shape.ranks, group_rank=rank)
    runtime = _schedules._PipelineScheduleRuntime([stand_in], shape.microbatches)
    runtime._prepare_schedule_with_comms(compute)

    def is_early(action: Any) -> bool:
        offset = {kind.RECV_F: -1, kind.RECV_B: 1}.get(action.computation_type)
        return offset is not None and shape.placement[action.stage_index + offset] in early_from

    own = runtime.pipeline_order_with_comms[rank]
    transfers = kind.SEND_F, kind.SEND_B, kind.RECV_F, kind.RECV_B
    first = next(at for at, action in enumerate(own) if action.computation_type in transfers)
    return [*own[:first], *sorted(own[first:], key=lambda action: not is_early(action))]


@contextmanager
def running(schedule: Any, lowered: Sequence[Any]) -> Iterator[None]:
    """The schedule runs these actions, and is afterwards exactly as it was."""
    if isinstance(schedule, _schedules._PipelineScheduleRuntime):
        changes: dict[str, object] = {"pipeline_order_with_comms": {schedule.rank: lowered}}
    else:
        runtime = _schedules._PipelineScheduleRuntime(
            [schedule._stage], schedule._n_microbatches, scale_grads=schedule.scale_grads
        )
        runtime.pipeline_order_with_comms = {runtime.rank: lowered}
        # The runtime lends only its loop. Shapes and losses stay with the job's own schedule.
        runtime._initialize_stages = schedule._initialize_stage
        vars(runtime).update({name: getattr(schedule, name) for name in _LOSS_METHODS})
        changes = {"_step_microbatches": runtime._step_microbatches}
    with overridden(schedule, changes):
        yield


@contextmanager
def wrapping_operations(
    schedule: Any, wrap: Callable[[Callable[..., Any], int, Operation | None], Callable[..., Any]]
) -> Iterator[None]:
    """`wrap` takes a method, its stage, and its operation, which is None for the loss."""
    methods = {
        "forward_one_chunk": Operation.FORWARD,
        "backward_one_chunk": Operation.BACKWARD,
        "backward_weight_one_chunk": Operation.WEIGHT,
    }
    stages = stages_of(schedule)
    loss = wrap(schedule._compute_loss, stages[0].num_stages - 1, None)
    with ExitStack() as stack:
        stack.enter_context(overridden(schedule, {"_compute_loss": loss}))
        for stage in stages:
            wrapped = {
                n: wrap(getattr(stage, n), stage.stage_index, op) for n, op in methods.items()
            }
            stack.enter_context(overridden(stage, wrapped))
        yield


def activations_held(stages: Sequence[Any]) -> int:
    """Counted from torch's own books: the microbatches that await a B, and those awaiting a W."""
    return sum(len(stage.fwd_cache) + len(stage.dw_runner) for stage in stages)


@contextmanager
def carrying_transfers(transfers: Transfers) -> Iterator[None]:
    _intercept_transfers()
    token = _transfers.set(transfers)
    try:
        yield
    finally:
        _transfers.reset(token)


@cache
def _intercept_transfers() -> None:
    def intercepted(start: Any) -> Callable[..., Any]:
        def batch_p2p(operations: list[Any], *args: Any, **kwargs: Any) -> Any:
            if operations and (transfers := _transfers.get()):
                return transfers(operations, lambda: start(operations, *args, **kwargs))
            return start(operations, *args, **kwargs)

        return batch_p2p

    _patches.wrap("torch.distributed.pipelining.schedules._batch_p2p", intercepted)


@contextmanager
def overridden(target: object, attributes: dict[str, Any]) -> Iterator[None]:
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
