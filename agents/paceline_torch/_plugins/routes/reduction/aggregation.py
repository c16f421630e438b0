"""Sums one bucket through the aggregators, on all ranks or on none.

The bucket keeps its values until every leader has said that it has all the sums. Otherwise all
ranks do it again on the ring.
"""

from collections.abc import Collection, Sequence
from enum import IntEnum

import torch

from paceline_torch._plugins.routes.reduction.client import AggregatorLost, Aggregators
from paceline_torch._plugins.routes.reduction.fixed_point import (
    BLOCK,
    FixedPoint,
    dequantize,
    quantize,
)
from paceline_torch._plugins.routes.reduction.groups import Groups
from paceline_torch._plugins.routes.reduction.layout import Span, spans, whole_blocks


class _Outcome(IntEnum):
    """The leaders take the worst of theirs."""

    SUMMED = 0
    UNFIT = 1
    LOST = 2


class Aggregation:
    """Sums the buckets of one directive. All ranks must give it the same ones, in one order."""

    def __init__(self, groups: Groups, bits: int, aggregators: Aggregators | None) -> None:
        self.groups, self._aggregators = groups, aggregators
        self._format = FixedPoint(bits, groups.nodes)
        self._staging = torch.empty(0, dtype=torch.float32, device="cpu")
        self.lost = False
        """The same on all ranks."""
        self.why_lost = ""
        """Known only to the leaders that lost it."""

    def sum(self, bucket: torch.Tensor, boundaries: Collection[int] | None = ()) -> bool:
        """Sums the bucket in place, and returns whether the aggregators did it.

        Args:
            boundaries: Where its gradients end. If that is not known, it takes the ring.
        """
        groups, layout = self.groups, list(spans(bucket.numel(), boundaries or ()))
        outcome = torch.tensor([_Outcome.UNFIT], dtype=torch.uint8, device="cpu")
        if boundaries is not None and not self.lost:
            staged = self._staged(bucket, layout)
            groups.sum_on_leader(staged)
            if self._aggregators:
                outcome[0] = self._exchange(self._aggregators, staged.view(-1, BLOCK))
                groups.greatest_of_leaders(outcome)
            groups.copy_from_leader(outcome)

        summed = int(outcome) == _Outcome.SUMMED
        if summed:
            groups.copy_from_leader(staged)
            if bucket.dtype is torch.float16:  # rounding up must not make an infinity
                staged.clamp_(torch.finfo(bucket.dtype).min, torch.finfo(bucket.dtype).max)
        else:
            if int(outcome) == _Outcome.LOST:
                self.close()
            staged = self._staged(bucket, layout)
            groups.sum_on_ring(staged)
        for span in layout:
            bucket[span.in_bucket].copy_(staged[span.in_blocks])
        return summed

    def interrupt(self) -> None:
        """Makes `sum` raise, on whichever thread it runs."""
        self.groups.interrupt()
        if self._aggregators:
            self._aggregators.interrupt()

    def close(self) -> None:
        self.lost = True
        if self._aggregators:
            self._aggregators.close()

    def _staged(self, bucket: torch.Tensor, layout: Sequence[Span]) -> torch.Tensor:
        """A float32 copy in host memory, in which zeros pad each span to whole blocks."""
        size = whole_blocks(layout[-1].in_blocks.stop)
        if len(self._staging) < size:
            self._staging = torch.empty(
                size, dtype=torch.float32, device="cpu", pin_memory=bucket.is_cuda
            )
        for span in layout:
            self._staging[span.in_blocks].copy_(bucket[span.in_bucket])
            self._staging[span.in_blocks.stop : whole_blocks(span.in_blocks.stop)].zero_()
        return self._staging[:size]

    def _exchange(self, aggregators: Aggregators, blocks: torch.Tensor) -> _Outcome:
        # This also waits for the last node to arrive, so that a late rank is never a stall.
        exponents = self._format.exponents(blocks)
        self.groups.greatest_of_leaders(exponents)
        if not (scales := self._format.scales(exponents)):
            return _Outcome.UNFIT
        up, down = scales
        try:
            aggregators.sum(
                len(blocks),
                encode=lambda span, out: quantize(blocks[span], up[span], out),
                decode=lambda span, sums: dequantize(sums, down[span], blocks[span]),
            )
        except AggregatorLost as error:
            self.why_lost = str(error)
            aggregators.close()  # the others then hear of it at once
            return _Outcome.LOST
        return _Outcome.SUMMED
