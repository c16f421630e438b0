"""BalancedTrainerMixin, for Hugging Face's Trainer. It imports nothing of transformers."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from paceline_torch._plugins.batches.balancer import Balancer
from paceline_torch._plugins.batches.deals import Deal
from paceline_torch._plugins.batches.parallelism import without_sync


@dataclass
class _Step:
    balancer: Balancer
    deal: Deal
    calls_left: int
    """Trainer counts its calls of `training_step` to know when to step, so their number stays."""
    losses: list[torch.Tensor] = field(default_factory=list)


class BalancedTrainerMixin:
    """Let Paceline move some of a step's samples from a slow rank to the others.

        class BalancedTrainer(BalancedTrainerMixin, transformers.Trainer): ...

    Gradients and logged losses stay as they are. Outside a TrainingJob and `paceline run`, it
    changes nothing.
    """

    _balanced_step: _Step | None = None

    def get_batch_samples(self: Any, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]
        self._balanced_step = None
        if batches and (balancer := Balancer.of(self.model_wrapped)):
            # A loss that is a mean over each microbatch would change if one were cut.
            is_a_sum = items is not None and self.model_accepts_loss_kwargs
            deal = balancer.deal(batches, lambda _: items, whole=not is_a_sum)
            self._balanced_step = _Step(balancer, deal, len(batches))
        return batches, items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        run = super().training_step  # type: ignore[misc]
        if not (step := self._balanced_step):
            return run(model, inputs, num_items_in_batch)
        shares, done = step.deal.shares, len(step.losses)
        step.calls_left -= 1
        # Trainer syncs gradients in its last call, so that gets the last share alone if it can.
        until = len(shares) - 1 if step.calls_left == 1 else min(done + 1, len(shares) - 1)
        for index in range(done, until if step.calls_left else len(shares)):
            batch, items = shares[index].batch, shares[index].weight
            if isinstance(items, torch.Tensor):
                items = items.to(num_items_in_batch.device)
            syncing = without_sync(model) if index < len(shares) - 1 else nullcontext()
            with syncing, step.balancer.running(step.deal, index):
                step.losses.append(run(model, batch, items))

        if step.calls_left:
            return torch.zeros((), device=self.args.device)  # type: ignore[attr-defined]
        self._balanced_step = None
        return step.deal.own_total(step.losses)
