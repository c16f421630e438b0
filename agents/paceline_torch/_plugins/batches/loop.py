"""balanced(), for a training loop that accumulates gradients by hand."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Generic, SupportsFloat, TypeVar

from torch import nn

from paceline_torch._plugins.batches import samples
from paceline_torch._plugins.batches.balancer import Balancer
from paceline_torch._plugins.batches.deals import Deal
from paceline_torch._plugins.batches.parallelism import without_sync

Batch = TypeVar("Batch")


class Microbatches(Generic[Batch]):
    def __init__(self, model: nn.Module, deal: Deal, balancer: Balancer | None) -> None:
        self._model, self._deal, self._balancer = model, deal, balancer

    def __iter__(self) -> Iterator[tuple[Batch, float]]:
        shares = self._deal.shares
        for index, share in enumerate(shares):
            with ExitStack() as stack:
                if index < len(shares) - 1:
                    stack.enter_context(without_sync(self._model))
                if self._balancer:
                    stack.enter_context(self._balancer.running(self._deal, index))
                yield share.batch, share.weight

    def total(self, values: Sequence[Any]) -> Any:
        """Add up a value, such as the weighted loss, over the samples that this rank has loaded.

        Give it one value for each turn of the loop. If one rank calls it, all must.
        """
        return self._deal.own_total(values)


def balanced(
    microbatches: Iterable[Batch],
    model: nn.Module,
    *,
    tokens: Callable[[Batch], SupportsFloat] | None = None,
) -> Microbatches[Batch]:
    """Let Paceline move some of a step's samples from a slow rank to the others.

        for batch, weight in balanced(microbatches, model):
            (mean_loss(model, batch) * weight).backward()
        optimizer.step()

    The gradient is that of the mean over this rank's samples, wherever they are run. It applies
    DDP's `no_sync()` itself. Outside a TrainingJob and `paceline run`, no sample ever moves.

    Args:
        microbatches: This rank's for one step. Each holds tensors with one row for each sample,
            in any nest of mappings, lists and tuples.
        model: Under DDP or FSDP2.
        tokens: Counts what a batch's loss is a mean over, if that is not its samples.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"balanced() takes a torch module, not {type(model).__name__}")
    loaded = list(microbatches)
    count: Callable[[Any], SupportsFloat] = tokens or _counter(loaded)
    total = sum(float(count(batch)) for batch in loaded) or 1.0

    def weigh(batch: Batch) -> float:
        return float(count(batch)) / total

    def may_cut(batch: Batch) -> bool:
        """The mean over a part with no tokens would be NaN."""
        rows = range(samples.count_samples(batch)) if tokens else ()
        return all(float(count(samples.rows_of(batch, row, row + 1))) for row in rows)

    if loaded and (balancer := Balancer.of(model)):
        return Microbatches(model, balancer.deal(loaded, weigh, may_cut=may_cut), balancer)
    return Microbatches(model, Deal.unmoved(loaded, weigh, sizes=()), None)


def _counter(microbatches: Sequence[Any]) -> Callable[[Any], int]:
    """Those whose samples cannot be counted never move, and have equal weights."""
    try:
        for batch in microbatches:
            samples.count_samples(batch)
    except samples.NotByRow:
        return lambda _: 1
    return samples.count_samples
