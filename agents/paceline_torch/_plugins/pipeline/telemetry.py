"""What a pipeline's rank says of each step in its record."""

from itertools import chain
from statistics import median
from typing import Any, NamedTuple

from paceline.pipeline import Operation
from paceline.wire.records import MAX_LINK_SAMPLES, Delegation, LinkEnd, StageRecord
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._plugins.pipeline.layout import Layout
from paceline_torch._plugins.pipeline.tracing import Trace

# A time of 0 for every W would say that backward passes are whole.
_LEAST_MS = 0.001


class StageTrace(NamedTuple):
    layout: Layout
    trace: Trace
    order: str
    max_activations: int
    delegation: Delegation


class PipelinePart(NamedTuple):
    stage: StageTrace | None
    """None for a schedule that could not be adopted."""
    cannot_replan: str

    @property
    def reached(self) -> bool:
        links = self.stage.trace.traffic.values() if self.stage else ()
        arrivals = (link.received[-1].arrived.result() for link in links if link.received)
        sends = (link.sent[-1] for link in links if link.sent)
        return all(mark.reached for mark in chain(arrivals, sends))

    def fields(self, began: TimingEvent) -> dict[str, Any]:
        stage = _stage_record(self.stage) if self.stage else None
        return {"stage": stage, "cannot_replan": self.cannot_replan}


def _stage_record(stage: StageTrace) -> StageRecord:
    layout, trace = stage.layout, stage.trace
    spans = {key: [span.ms for span in own] for key, own in trace.spans.items()}

    def typical_ms(index: int, *operations: Operation | None) -> float:
        """The first and the last of a step may also hold FSDP's or DDP's wait for other ranks."""
        times = (median(spans[index, each]) for each in operations if (index, each) in spans)
        return round(max(_LEAST_MS, sum(times)), 3)

    first, *later = (
        (
            typical_ms(index, Operation.FORWARD, None),
            typical_ms(index, Operation.BACKWARD),
            typical_ms(index, Operation.WEIGHT) if layout.split else 0.0,
        )
        for index in layout.stages
    )
    ends = {
        link == layout.index: _link_end(trace, layout.ranks[peer])
        for link, peer in layout.neighbours.items()
    }
    busy_ms = sum(map(sum, spans.values()))
    typical_stalls_ms = (
        median(spans[key]) - median(span.computing_ms for span in own)
        for key, own in trace.spans.items()
    )
    return StageRecord(
        replica=layout.ranks[0],
        index=layout.index,
        stages=layout.shape.ranks,
        microbatches=layout.shape.microbatches,
        max_activations=stage.max_activations,
        peak_activations=trace.peak_activations,
        order=stage.order,
        own_order=layout.own_order[layout.index],
        forward_ms=first[0],
        backward_ms=first[1],
        weight_ms=first[2],
        later_stages_ms=tuple(later),
        wait_ms=round(max(0.0, trace.last_ended.ms_since(trace.ready) - busy_ms), 3),
        synchronized=trace.synchronized,
        stall_ms=round(sum(typical_stalls_ms), 3) if trace.times_stalls else None,
        upstream=ends.get(False),
        downstream=ends.get(True),
        delegation=stage.delegation,
    )


def _link_end(trace: Trace, peer: int) -> LinkEnd | None:
    def times(marks: list[TimingEvent]) -> tuple[float, ...]:
        # A delegate may have a transfer before the step begins.
        return tuple(_ms(trace.ready, m) or -_ms(m, trace.ready) for m in marks[:MAX_LINK_SAMPLES])

    traffic = trace.traffic[peer]
    if not traffic.sent or len(traffic.sent) != len(traffic.received):
        return None  # a frozen stage is sent no gradients, and one direction cannot be timed alone
    return LinkEnd(
        sent_ms=times(traffic.sent),
        arrived_ms=times([receive.arrived.result() for receive in traffic.received]),
        posted_ms=times([receive.posted for receive in traffic.received]),
    )


def _ms(start: TimingEvent, end: TimingEvent) -> float:
    return round(end.ms_since(start), 3)
