"""Everything of torch's that Paceline changes, by name, with the reason.

Nothing else may be changed: the functions here refuse other names, and a test compares torch before
and after instrumenting. No entry is an object that a compiler hashes or copies into a graph. Every
wrapper passes its arguments, its result and its exceptions through as they are.

Two kinds of change are to the job's own objects, and not to torch. A few weights of a DDP model get
a gradient hook. And while a pipeline's step runs, the schedule's methods are swapped, and
afterwards put back.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import update_wrapper
from pkgutil import resolve_name
from typing import Any, TypeVar

import torch

from paceline.wire.records import TRANSFERS

Function = TypeVar("Function", bound=Callable[..., Any])

GROUP_METHODS = {
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce",
    "allgather": "all_gather",
    "allgather_coalesced": "all_gather",
    "allgather_into_tensor_coalesced": "all_gather",
    "_allgather_base": "all_gather",
    "all_gather_single": "all_gather",
    "all_gather_single_coalesced": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "reduce_scatter_tensor_coalesced": "reduce_scatter",
    "_reduce_scatter_base": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "reduce_scatter_single_coalesced": "reduce_scatter",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all",
    "all_to_all_single": "all_to_all",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "gather_into_tensor": "gather",
    "gather_single": "gather",
    "scatter": "scatter",
    "barrier": "barrier",
    "monitored_barrier": "barrier",
    "send": TRANSFERS,
    "recv": TRANSFERS,
    "recv_anysource": TRANSFERS,
}
"""The methods of ProcessGroup that are wrapped, each with the operation that it is reported as."""

_SCHEDULES = "torch.distributed.pipelining.schedules"

WRAPPED = {
    "torch.distributed.distributed_c10d._update_default_pg": (
        "A run begins and ends with the default process group, and torch has no hook for that."
    ),
    **{
        f"torch.distributed.ProcessGroup.{method}": (
            "It may wait for other ranks. The hooks that a group has from torch 2.14 do not say "
            "when the caller stops waiting."
        )
        for method in GROUP_METHODS
    },
    "torch.distributed.ProcessGroup._end_coalescing": "A batch of operations begins here.",
    "torch.distributed.ProcessGroup._start_coalescing": "A batch follows its group's route.",
    "torch.distributed.ProcessGroup.abort": "It must also end what waits on the group's route.",
    "torch.distributed.ProcessGroupNCCL.abort": "It must also end what waits on the group's route.",
    "torch.distributed.ProcessGroupNCCL.register_mem_pool": "Such a group is never rerouted.",
    "torch.distributed.ProcessGroupNCCL._comm_ptr": "Such a group is never rerouted.",
    "torch.distributed.Work.wait": "It waits for other ranks.",
    "torch.distributed._broadcast_coalesced": "DDP waits here for rank 0's buffers.",
    "torch.distributed.algorithms.join.Join.notify_join_context": (
        "DDP calls it before each forward pass, which is how its models are found."
    ),
    "torch.cuda.Stream.wait_event": "FSDP's computing stream waits here for its collectives.",
    "torch.cuda.CUDAGraph.capture_begin": "Before torch 2.14, in place of its graph hook.",
    "torch.cuda.CUDAGraph.capture_end": "Before torch 2.14, in place of its graph hook.",
    "torch.cuda.CUDAGraph.replay": "Before torch 2.14, in place of its graph hooks.",
    f"{_SCHEDULES}.PipelineScheduleSingle.step": "A pipeline's step is timed and re-planned.",
    f"{_SCHEDULES}.PipelineScheduleMulti.step": "A pipeline's step is timed and re-planned.",
    f"{_SCHEDULES}._batch_p2p": "A pipeline's transfers are timed and delegated.",
    "torch.optim.Optimizer._patch_step_function": (
        "The first optimizer loads the library, which then puts torch's function back."
    ),
}

HOOKS = {
    "torch.optim.optimizer.register_optimizer_step_pre_hook": "It ends a training step.",
    "torch.optim.optimizer.register_optimizer_step_post_hook": "A checkpoint is saved there.",
    "torch.cuda.graphs.register_graph_capture_start_hook": "What a graph holds is noted.",
    "torch.cuda.graphs.register_graph_capture_end_hook": "What a graph holds is noted.",
    "torch.cuda.graphs.register_graph_replay_start_hook": "A replay may wait for other ranks.",
    "torch.cuda.graphs.register_graph_replay_end_hook": "A replay may be a training step.",
}
"""torch's own hooks, by the function that registers one."""

KERNELS = {
    "_c10d_functional::wait_tensor": (
        "Functional collectives wait here, also in compiled code. Only the kernels for real CPU "
        "and CUDA tensors are added, and they call torch's. The operator stays as it is."
    ),
}

ROUTING_KERNELS = {
    "c10d::": "Every collective and transfer passes here, whoever has begun it.",
    "_c10d_functional::batch_p2p_ops": "It begins its batch in C++, past `_start_coalescing`.",
}
"""By the start of the operator's name. They are there only while some group is rerouted."""

_libraries: list[torch.library.Library] = []
"""A library's kernels last only as long as it does."""


def wrap(name: str, wrapper_for: Callable[[Any], Callable[..., Any]]) -> None:
    """Replaces a function with `wrapper_for(function)`, unless this torch lacks the function."""
    assert name in WRAPPED, f"{name} must be listed with its reason"
    if not is_in_torch(name):
        return
    owner, attribute = _locate(name)
    original = getattr(owner, attribute)
    wrapper = update_wrapper(wrapper_for(original), original)
    is_static = isinstance(inspect.getattr_static(owner, attribute), staticmethod)
    setattr(owner, attribute, staticmethod(wrapper) if is_static else wrapper)


def is_in_torch(name: str) -> bool:
    try:
        return hasattr(*_locate(name))
    except AttributeError:  # as a build without NCCL lacks its class
        return False


def add_hook(name: str, hook: Callable[..., None]) -> None:
    assert name in HOOKS, f"{name} must be listed with its reason"
    getattr(*_locate(name))(hook)


def wrap_kernel(name: str, wrapper_for: Callable[[Any], Callable[..., Any]]) -> None:
    """Gives an operator CPU and CUDA kernels, made from the one that torch has for all devices."""
    assert name in KERNELS, f"{name} must be listed with its reason"
    namespace, short_name = name.split("::")
    operator = getattr(getattr(torch.ops, namespace), short_name).default

    def torchs_kernel(*arguments: Any) -> Any:
        with torch._C.DisableTorchFunction():  # the job's modes have seen this call already
            return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments)

    library = torch.library.Library(namespace, "IMPL")
    for device in "CPU", "CUDA":
        library.impl(short_name, wrapper_for(torchs_kernel), device)
    _libraries.append(library)


@contextmanager
def routing_kernels(kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Each kernel runs just before torch's own, and is given the dispatch keys first.

    No other thread may be in one of these operators when the context is left.
    """
    libraries = []
    try:
        for name, kernel in kernels.items():
            assert name.startswith(tuple(ROUTING_KERNELS)), f"{name} must be listed with its reason"
            namespace, short_name = name.split("::")
            libraries.append(torch.library.Library(namespace, "IMPL"))
            libraries[-1].impl(short_name, kernel, "BackendSelect", with_keyset=True)
        yield
    finally:
        for library in libraries:
            library._destroy()


def never_compiled(function: Function) -> Function:
    """Keeps torch.compile from compiling a function that eager code calls, or what that calls.

    `torch.compiler.disable` would import the compiler, which reads its settings at that moment.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function

    # Before torch 2.7, a frame can be skipped only by itself.
    disabled = torch._compile._disable_dynamo(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return disabled(*args, **kwargs)

    frames.skip_code(call.__code__)
    return update_wrapper(call, function)  # type: ignore[return-value]


def opaque(function: Function) -> Function:
    """Like `never_compiled`. A trace that reaches it also stops, as at the C++ that it wraps."""
    function = never_compiled(function)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def _locate(name: str) -> tuple[Any, str]:
    owner, _, attribute = name.rpartition(".")
    return resolve_name(owner), attribute
