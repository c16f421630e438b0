"""Turns a directive into the means to follow it, while training goes on."""

from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist

from paceline.wire.directive import MAX_SEATS, Directive, DirectiveError, Reduction
from paceline.wire.frames import Hello
from paceline_torch._reduction.aggregation import Aggregation
from paceline_torch._reduction.client import AggregatorLost, Aggregators
from paceline_torch._reduction.groups import Groups


class ActiveConfig(NamedTuple):
    """All that a directive decides."""

    reduction: Reduction | None = None
    aggregation: Aggregation | None = None

    def close(self) -> None:
        if self.aggregation:
            self.aggregation.close()


@dataclass(frozen=True)
class Resources:
    groups: Groups
    bits: int
    collnet: dist.ProcessGroup | None

    def check(self, directive: Directive) -> None:
        mode = directive.reduction and directive.reduction.mode
        if directive.pipeline_order is not None or directive.delegated_links:
            raise DirectiveError("unfit: this job has no pipeline")
        directive.check_asks_only("reduction")
        if mode == "collnet" and not self.collnet:
            raise DirectiveError("unfit: NCCL has not been seen to run CollNet in this job")
        if mode == "aggregator" and self.groups.nodes > MAX_SEATS:
            raise DirectiveError(f"unfit: aggregators take at most {MAX_SEATS} nodes")

    def prepare(self, directive: Directive) -> ActiveConfig:
        """Raises DirectiveError unless this rank, if it leads, is admitted by every aggregator."""
        reduction, generation = directive.reduction, directive.generation
        if not reduction or reduction.mode != "aggregator":
            return ActiveConfig(reduction)

        aggregators = None
        if (seat := self.groups.seat) is not None:
            hello = Hello(ticket=reduction.ticket, generation=generation, seat=seat, bits=self.bits)
            try:
                aggregators = Aggregators(reduction.aggregators, hello, reduction.stall_ms / 1000)
            except AggregatorLost as error:
                raise DirectiveError(f"unreachable: {error}") from None
        return ActiveConfig(reduction, Aggregation(self.groups, self.bits, aggregators))
