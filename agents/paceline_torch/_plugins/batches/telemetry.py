"""Times each piece of a step apart from its waits."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from paceline.wire.records import MAX_PIECE_SIZES, BatchRecord
from paceline_torch._heartbeat import HeartbeatSender
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._measure.waits import Span


class BatchTrace:
    def __init__(self, record: BatchRecord, device: torch.device) -> None:
        self._record, self._device = record, device
        self._pieces: list[tuple[int, Span, list[Span]]] = []
        """Each one's size, its own span, and those of its waits."""

    @contextmanager
    def timing(self, size: int) -> Iterator[None]:
        waits = HeartbeatSender.current and HeartbeatSender.current.waits
        if waits and self._record.slow_ranks:
            waits.sampler.stay_alert()  # the slow rank is judged by every step
        if not (waits and waits.timing):
            yield
            return
        began, known = TimingEvent(self._device), waits.timed_so_far()
        yield
        self._pieces.append((size, (began, TimingEvent(self._device)), waits.timed_since(known)))

    @property
    def reached(self) -> bool:
        return all(ended.reached for _, _, spans in self._pieces for _, ended in spans)

    def fields(self, began: TimingEvent) -> dict[str, Any]:
        times = defaultdict(list)
        for size, span, waits in self._pieces:
            times[size].append(max(0.0, _ms(span) - sum(map(_ms, waits))))
        pieces = tuple((size, len(own), round(sum(own), 3)) for size, own in sorted(times.items()))
        return {"batch": replace(self._record, pieces=pieces[-MAX_PIECE_SIZES:])}


def _ms(span: Span) -> float:
    return span[1].ms_since(span[0])
