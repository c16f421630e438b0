"""Times each piece of a step apart from its waits."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from paceline.wire.records import MAX_MICROBATCHES, MAX_PIECE_SIZES, BatchRecord
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._measure.waits import Waits, WorkSpan


class _Piece(NamedTuple):
    size: int
    span: WorkSpan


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
        self._pieces.append(_Piece(size, WorkSpan(began, TimingEvent(device), stalls[earlier:])))

    @property
    def reached(self) -> bool:
        return all(piece.span.ended.reached for piece in self._pieces)

    def fields(self, began: TimingEvent) -> dict[str, Any]:
        times = defaultdict(list)
        for size, span in self._pieces:
            times[size].append(span.computing_ms)
        pieces = tuple((size, len(own), round(sum(own), 3)) for size, own in sorted(times.items()))
        return {"batch": replace(self._record, pieces=pieces[-MAX_PIECE_SIZES:])}
