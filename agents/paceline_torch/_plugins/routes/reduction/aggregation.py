"""Sums one bucket through the aggregators, on all ranks or on none.

The bucket keeps its values until every leader has said that it has all the sums. Otherwise all
ranks do it again on the ring.
"""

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


class _Outcome(IntEnum):
    """The leaders take the worst of theirs."""

    SUMMED = 0
    NOT_FINITE = 1
    LOST = 2


class Aggregation:
    """It lasts as long as one directive. All ranks must give it the same buckets, in one order."""

    def __init__(self, groups: Groups, bits: int, aggregators: Aggregators | None) -> None:
        self.groups, self._aggregators = groups, aggregators
        self._format = FixedPoint(bits, groups.nodes)
        self._staging = torch.empty(0, dtype=torch.float32, device="cpu")
        self.lost = False
        """The same on all ranks."""
        self.why_lost = ""
        """Known only to the leaders that lost it."""

    def sum(self, bucket: torch.Tensor) -> bool:
        """In place. Returns whether the aggregators did it."""
        count, groups = bucket.numel(), self.groups
        outcome = torch.tensor([_Outcome.LOST], dtype=torch.uint8, device="cpu")
        if not self.lost:
            blocks = self._staged(bucket)
            groups.sum_on_leader(blocks)
            if self._aggregators:
                outcome[0] = self._exchange(self._aggregators, blocks)
                groups.greatest_of_leaders(outcome)
            groups.copy_from_leader(outcome)

        sums, summed = self._staging[:count], int(outcome) == _Outcome.SUMMED
        if summed:
            groups.copy_from_leader(sums)
            if bucket.dtype is torch.float16:  # rounding up must not make an infinity
                sums.clamp_(torch.finfo(bucket.dtype).min, torch.finfo(bucket.dtype).max)
        else:
            if int(outcome) == _Outcome.LOST:
                self.close()
            sums = self._staged(bucket).view(-1)[:count]
            groups.sum_on_ring(sums)
        bucket.copy_(sums)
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

    def _staged(self, bucket: torch.Tensor) -> torch.Tensor:
        """A copy in host memory, as whole blocks of float32."""
        count = bucket.numel()
        padded = -(-count // BLOCK) * BLOCK
        if len(self._staging) < padded:
            self._staging = torch.empty(
                padded, dtype=torch.float32, device="cpu", pin_memory=bucket.is_cuda
            )
        self._staging[:count].copy_(bucket)
        self._staging[count:padded].zero_()
        return self._staging[:padded].view(-1, BLOCK)

    def _exchange(self, aggregators: Aggregators, blocks: torch.Tensor) -> _Outcome:
        # This also waits for the last node to arrive, so that a late rank is never a stall.
        exponents = self._format.exponents(blocks)
        self.groups.greatest_of_leaders(exponents)
        if not (scales := self._format.scales(exponents)):
            return _Outcome.NOT_FINITE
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
