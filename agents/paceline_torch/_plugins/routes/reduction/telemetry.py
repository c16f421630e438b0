"""When each bucket was ready, and when it was summed."""

from dataclasses import dataclass
from typing import Any

from paceline.wire.records import MAX_BUCKET_SAMPLES, MAX_TEXT_LENGTH, ReductionRecord
from paceline_torch._measure.timing import TimingEvent
from paceline_torch._measure.waits import StepWaits


@dataclass
class BucketTrace:
    values: int
    size_bytes: int
    fits_fixed_point: bool
    ready: TimingEvent
    done: TimingEvent | None = None
    redone: bool = False


class ReductionTrace:
    def __init__(self, why_lost: str, **known: Any) -> None:
        """`known` has the fields of the record that do not come from the buckets."""
        self._known: dict[str, Any] = known | {"why_lost": why_lost[:MAX_TEXT_LENGTH]}
        self.buckets: list[BucketTrace] = []
        self._waits = StepWaits(whole=False)

    @property
    def values(self) -> int:
        return sum(bucket.values for bucket in self.buckets)

    def end_step(self, waits: StepWaits, has_collnet: bool) -> None:
        self._waits = waits
        self._known["has_collnet"] = has_collnet

    @property
    def reached(self) -> bool:
        marks = [bucket.done or bucket.ready for bucket in self.buckets]
        marks += [ended for _, ended in self._waits.stalls]
        return all(mark.reached for mark in marks)

    def fields(self, began: TimingEvent) -> dict[str, Any]:
        def ms(mark: TimingEvent) -> float:
            return round(mark.ms_since(began), 3)

        buckets, size = self.buckets, -(-len(self.buckets) // MAX_BUCKET_SAMPLES)
        # Counted from the end, so that the last sample is ready when the last bucket is.
        runs = [buckets[max(0, end - size) : end] for end in range(len(buckets), 0, -size)][::-1]
        stall_ms = sum(ended.ms_since(start) for start, ended in self._waits.stalls)
        record = ReductionRecord(
            **self._known,
            stall_ms=round(stall_ms, 3) if self._waits.whole else None,
            redone=sum(bucket.redone for bucket in buckets),
            fits_fixed_point=all(bucket.fits_fixed_point for bucket in buckets),
            buckets=len(buckets),
            values=self.values,
            bucket_bytes=tuple(sum(bucket.size_bytes for bucket in run) for run in runs),
            ready_ms=tuple(ms(run[-1].ready) for run in runs),
            done_ms=tuple(max(ms(b.done or b.ready) for b in run) for run in runs),
        )
        return {"reduction": record}
