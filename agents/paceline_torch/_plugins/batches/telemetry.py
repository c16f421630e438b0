"""Times each piece of a step apart from its waits."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from paceline.wire.records import MAX_MICROBATCHES, MAX_PIECE_SIZES, BatchRecord
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._measure.waits import Span, Waits


class _Piece(NamedTuple):
    size: int
    span: Span
    stalls: list[Span]
    """The waits within it that held up computing. FSDP's collectives mostly run beside it."""


class BatchTrace:
    """One training step, which may call `balanced()` more than once."""

    def __init__(self, record: BatchRecord) -> None:
        self._record = record
        self._pieces: list[_Piece] = []

    def extend(self, record: BatchRecord) -> None:
        sizes = (*self._record.sizes, *record.sizes)[:MAX_MICROBATCHES]
        self._record = replace(record, sizes=sizes)

    @contextmanager
    def timing(self, size: int, waits: Waits | None, device: torch.device) -> Iterator[None]:
        if waits and self._record.slow_ranks:
            waits.sampler.stay_alert()  # the slow rank is judged by every step
        if not (waits and waits.timing):
            yield
            return
        stalls = waits.step.stalls
        began, earlier = TimingEvent(device), len(stalls)
        yield
        self._pieces.append(_Piece(size, (began, TimingEvent(device)), stalls[earlier:]))

    @property
    def reached(self) -> bool:
        return all(piece.span[1].reached for piece in self._pieces)

    def fields(self, began: TimingEvent) -> dict[str, Any]:
        times = defaultdict(list)
        for size, span, stalls in self._pieces:
            times[size].append(max(0.0, _ms(span) - sum(map(_ms, stalls))))
        pieces = tuple((size, len(own), round(sum(own), 3)) for size, own in sorted(times.items()))
        return {"batch": replace(self._record, pieces=pieces[-MAX_PIECE_SIZES:])}


def _ms(span: Span) -> float:
    return span[1].ms_since(span[0])
