"""What AdaptiveSchedule needs of torch's private API. tests/training/test_adapter.py pins it."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from paceline_torch._splitting import splits_soundly

SUPPORTED_TORCH = "2.13"


def misfit(stage: Any) -> str | None:
    """Why this stage cannot be run an operation at a time, if so."""
    if not torch.__version__.startswith(f"{SUPPORTED_TORCH}."):
        return f"torch {torch.__version__} is not supported, only {SUPPORTED_TORCH}"
    if not isinstance(stage, PipelineStage):
        return "only stages built with PipelineStage(...) are supported, not traced ones"
    if any(isinstance(weight, DTensor) for weight in stage.submod.parameters()):
        return "stages sharded by FSDP or tensor parallelism are not supported"
    if getattr(stage.submod, "static_graph", False):
        return "DDP with static_graph=True is not supported"
    return None


class HookedSchedule(Schedule1F1B):
    """torch's schedule, with its loop over microbatches open to replacement.

    Splitting the batch, merging the outputs and evaluation all stay torch's own.
    """

    @property
    def _training(self) -> bool:
        return getattr(self, "_has_backward", True)

    @property
    def _replaces_loop(self) -> bool:
        raise NotImplementedError

    def _run_operations(self, operations: "StageOperations", new_shapes: bool) -> None:
        """`new_shapes` holds on all ranks at the first step, and after each evaluation."""
        raise NotImplementedError

    def _step_microbatches(self, *args: Any, **kwargs: Any) -> None:
        if self._replaces_loop and self._training:
            self._own_loop(*args, **kwargs)
        else:
            super()._step_microbatches(*args, **kwargs)

    def _initialize_stage(self, *args: Any, **kwargs: Any) -> None:
        """Inferring shapes runs a forward pass, which would set DDP off a microbatch too early."""
        module = self._stage.submod
        with module.no_sync() if isinstance(module, DistributedDataParallel) else nullcontext():
            super()._initialize_stage(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _own_loop(
        self,
        arg_mbs: list[Any] | None = None,
        kwarg_mbs: list[Any] | None = None,
        target_mbs: list[Any] | None = None,
        losses: list[torch.Tensor] | None = None,
        return_outputs: bool = True,
        loss_kwargs: dict[str, Any] | None = None,
    ) -> None:
        args, kwargs = self._check_inputs(arg_mbs, kwarg_mbs, target_mbs, losses)
        new_shapes = not self._stage_backward_initialized
        self._initialize_stage(
            args[0], kwargs[0], target_mbs[0] if target_mbs else None, loss_kwargs
        )
        self._run_operations(
            StageOperations(self, args, kwargs, target_mbs, loss_kwargs, return_outputs), new_shapes
        )
        self._update_losses(self._stage, losses)  # type: ignore[no-untyped-call]
        if isinstance(self._stage.submod, DistributedDataParallel):
            _average_over_replicas(self._stage.submod)
        self._stage.perform_reduce_grad(self._n_microbatches if self.scale_grads else 1)


class StageOperations:
    """One step's work on one stage, a microbatch and an operation at a time."""

    def __init__(
        self,
        schedule: Schedule1F1B,
        args: Sequence[Any],
        kwargs: Sequence[Any],
        targets: Sequence[Any] | None,
        loss_kwargs: dict[str, Any] | None,
        keep_outputs: bool,
    ) -> None:
        self._schedule, self._stage = schedule, schedule._stage
        self._args, self._kwargs = args, kwargs
        self._targets, self._loss_kwargs = targets, loss_kwargs
        self._keep_outputs = keep_outputs and self._stage.is_last
        self._weights_owed: set[int] = set()
        # torch's split backward runs no hook that waits for a gradient to be accumulated.
        weights = self._stage.submod.parameters()
        self._splittable_weights = [w for w in weights if not w._post_accumulate_grad_hooks]

    @property
    def activations_held(self) -> int:
        """Counted from torch's own books, not from the plan."""
        return len(self._stage.fwd_cache) + len(self._weights_owed)

    def activation_buffers(self, microbatch: int) -> list[torch.Tensor]:
        return [op.tensor for op in self._stage.get_fwd_recv_ops(microbatch)]

    def gradient_buffers(self, microbatch: int) -> list[torch.Tensor]:
        return [op.tensor for op in self._stage.get_bwd_recv_ops(microbatch)]

    def forward(self, microbatch: int) -> list[torch.Tensor]:
        """Returns the activations for the next stage."""
        stage = self._stage
        output = stage.forward_one_chunk(
            microbatch, self._args[microbatch], self._kwargs[microbatch], save_forward_output=False
        )
        if self._keep_outputs:
            # An attached output would keep its graph, and so its activations, to the step's end.
            stage.output_chunks.append(tree_map_only(torch.Tensor, torch.Tensor.detach, output))
        self._schedule._maybe_compute_loss(
            stage, output, self._targets, microbatch, self._loss_kwargs
        )
        return [op.tensor for op in stage.get_fwd_send_ops(microbatch)]

    def backward(self, microbatch: int) -> list[torch.Tensor]:
        """Returns the gradients for the stage before.

        Where torch cannot put off the weight gradient soundly, it is computed here too.
        """
        stage, losses = self._stage, self._schedule._internal_losses
        outputs, inputs = stage.fwd_cache[microbatch]
        loss = losses[microbatch] if stage.is_last else None
        roots = outputs if loss is None else (loss,)
        split = stage.is_first or splits_soundly(roots, inputs, self._splittable_weights)
        if split and not stage.is_first:
            # torch's split backward detaches its roots in place, which a view does not allow.
            if loss is None:
                stage.fwd_cache[microbatch] = tuple(map(_unviewed, outputs)), inputs
            else:
                loss = _unviewed(loss)

        stage.backward_one_chunk(microbatch, loss=loss, full_backward=not split)
        if split:
            self._weights_owed.add(microbatch)
        if stage.is_last:
            losses[microbatch] = losses[microbatch].detach()
        return [op.tensor for op in stage.get_bwd_send_ops(microbatch)]

    def weight(self, microbatch: int) -> None:
        if microbatch not in self._weights_owed:
            return
        fresh = [weight for weight in self._stage.submod.parameters() if weight.grad is None]
        self._stage.backward_weight_one_chunk(microbatch)
        self._weights_owed.remove(microbatch)
        # torch keeps a first gradient as it comes, though it may share memory with anything.
        for weight in fresh:
            if weight.grad is not None and not self._stage.is_first:
                weight.grad = weight.grad.clone()


def _average_over_replicas(module: DistributedDataParallel) -> None:
    """DDP never sees a split backward pass, so it is shown one more that adds nothing.

    Its own reducer then does the work, with the user's buckets and communication hook.
    """
    if not module.require_backward_grad_sync:
        return
    used = {w: w.grad for w in module.parameters() if w.requires_grad and w.grad is not None}
    zeros = [
        torch.zeros_like(gradient) if gradient.is_sparse else w.new_zeros(()).expand_as(w)
        for w, gradient in used.items()
    ]
    module.reducer.prepare_for_backward([weight.view_as(weight) for weight in used])
    torch.autograd.backward(list(used), zeros)


def _unviewed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor._is_view() else tensor
