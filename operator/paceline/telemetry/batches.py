"""How long each rank takes for a sample, against its peers, however a step's samples are shared."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import linear_regression, median, median_low

from paceline.wire.records import BatchRecord

_LEAST_MS = 0.001


@dataclass(frozen=True, kw_only=True)
class BatchStep:
    sizes: tuple[int, ...]
    """The samples in each microbatch, on a typical rank."""
    lockstep: bool
    obstacle: str
    rebalanced: bool
    slowness: tuple[float, ...] = ()
    """By rank, its time over what a typical one would take for the same. Empty if not timed."""
    compute_ms: float = 0.0
    """What a typical rank takes for the samples that it loads."""


def join_batches(by_rank: Sequence[BatchRecord]) -> BatchStep:
    sizes = sorted((record.sizes for record in by_rank), key=sum)[len(by_rank) // 2]
    slowness, compute_ms = tuple[float, ...](), 0.0
    if all(record.pieces for record in by_rank):
        # Small pieces cost more for each sample, so a rank that runs them would else stay slow.
        in_samples = _relative(by_rank, 0.0, 1.0)
        typical = [r for r, factor in zip(by_rank, in_samples, strict=True) if factor <= 1]
        fixed_ms, sample_ms = _fit(typical)
        slowness = _relative(by_rank, fixed_ms, sample_ms)
        compute_ms = len(sizes) * fixed_ms + sum(sizes) * sample_ms
    return BatchStep(
        sizes=sizes,
        lockstep=any(record.lockstep for record in by_rank),
        obstacle=next((record.obstacle for record in by_rank if record.obstacle), ""),
        rebalanced=any(record.slow_ranks for record in by_rank),
        slowness=slowness,
        compute_ms=round(compute_ms, 3),
    )


def _relative(
    records: Sequence[BatchRecord], fixed_ms: float, sample_ms: float
) -> tuple[float, ...]:
    ratios = [
        max(_LEAST_MS, sum(ms for _, _, ms in record.pieces))
        / sum(count * (fixed_ms + size * sample_ms) for size, count, _ in record.pieces)
        for record in records
    ]
    usual = median_low(ratios)
    return tuple(round(ratio / usual, 3) for ratio in ratios)


def _fit(records: Sequence[BatchRecord]) -> tuple[float, float]:
    """A piece's fixed time, and that of each sample in it."""
    by_size = defaultdict[int, list[float]](list)
    for record in records:
        for size, count, ms in record.pieces:
            by_size[size] += [max(_LEAST_MS, ms / count)] * min(count, 8)
    sizes, times = list(by_size), list(map(median, by_size.values()))
    if max(sizes) >= 2 * min(sizes):
        sample_ms, fixed_ms = linear_regression(sizes, times)
        if sample_ms > 0 and fixed_ms >= 0:
            return fixed_ms, sample_ms
    return 0.0, median(by_size[max(sizes)]) / max(sizes)
