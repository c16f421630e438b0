"""NIXT's views of bus bandwidth (arXiv 2608.01449). Each compares within one operation and size."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np

from paceline.telemetry.nccl.operations import Floats, Integers, Operations, Stream

TIME_BINS = 12
MAX_BUCKETS = 64
"""Those that take the most time. With uneven sequence lengths there may be thousands."""

_HISTOGRAM_BINS = 40


def communicator_class(ranks: int, nodes: int) -> str:
    if ranks == 1:
        return "single rank"
    return "NVLink only" if nodes == 1 else "NIC only" if nodes == ranks else "mixed"


def bus_factor(operation: str, ranks: int) -> float:
    """Bus bandwidth over the logged size per unit of time."""
    if operation == "AllReduce":
        return 2 * (ranks - 1) / ranks
    return ranks - 1 if operation in ("AllGather", "AllGatherV", "ReduceScatter") else 1


@dataclass(frozen=True)
class Spread:
    """In 10^9 bytes a second."""

    count: int
    min: float
    p25: float
    p50: float
    p75: float
    max: float
    cv: float

    @classmethod
    def of(cls, values: Floats) -> Self:
        ordered, last = np.sort(values), len(values) - 1
        low, p25, p50, p75, high = ordered[[last * quarter // 4 for quarter in range(5)]].tolist()
        mean = float(values.mean())
        return cls(len(values), low, p25, p50, p75, high, float(values.std()) / mean if mean else 0)


@dataclass(frozen=True, kw_only=True)
class Bucket:
    communicator_class: str
    operation: str
    size_bytes: int
    ranks: int
    nodes: int
    seconds: float
    """Summed over ranks."""
    bandwidth: Spread
    by_host: dict[str, Spread]
    over_time: list[Spread | None]
    """Empty without timestamps."""
    histogram: list[int]
    """From 0 to the highest bandwidth."""


@dataclass(frozen=True)
class Views:
    buckets: list[Bucket]
    """By time taken."""
    buckets_left_out: int
    seconds_per_bin: float


def make_views(operations: Operations) -> Views:
    families: defaultdict[tuple[str, int, int], list[Stream]] = defaultdict(list)
    for stream in sorted(operations):
        families[stream.operation, stream.ranks, stream.nodes].append(stream)
    times = [t for rows in operations.values() for t in rows.logged_us[[0, -1]].tolist() if t]
    began, bin_us = (
        min(times, default=0),
        (max(times, default=0) - min(times, default=0)) / TIME_BINS,
    )

    buckets: list[Bucket] = []
    sizes_seen = 0
    for streams in families.values():
        family = _Family(streams, operations, began, bin_us)
        sizes_seen += len(family.sizes)
        buckets += filter(None, map(family.bucket, np.argsort(-family.total_us)[:MAX_BUCKETS]))
    buckets = sorted(buckets, key=lambda bucket: -bucket.seconds)[:MAX_BUCKETS]
    return Views(buckets, sizes_seen - len(buckets), bin_us / 1e6)


class _Family:
    """One operation on communicators of one shape, at every size."""

    def __init__(self, streams: list[Stream], operations: Operations, began: int, bin_us: float):
        every = [operations[stream] for stream in streams]
        self._like, self._timed = streams[0], bin_us > 0
        self._hosts = list(dict.fromkeys(stream.host for stream in streams))
        index = {host: number for number, host in enumerate(self._hosts)}
        numbers = np.array([index[stream.host] for stream in streams], np.int32)
        self._host = np.repeat(numbers, list(map(len, every)))
        self._us = np.concatenate([rows.duration_us for rows in every], dtype=np.float32)
        since = np.concatenate([rows.logged_us - began for rows in every], dtype=np.float32)
        self._bin = np.clip(since / max(1.0, bin_us), 0, TIME_BINS - 1).astype(np.int8)

        sizes = np.concatenate([rows.size_bytes for rows in every])
        self.sizes: Integers = np.unique(sizes)
        self._size = np.searchsorted(self.sizes, sizes)
        self.total_us = np.bincount(self._size, self._us)

    def bucket(self, size_number: int) -> Bucket | None:
        chosen, like = (self._size == size_number) & (self._us > 0), self._like
        if not chosen.any():
            return None
        size = int(self.sizes[size_number])
        gbs = np.float32(bus_factor(like.operation, like.ranks) * size / 1000) / self._us[chosen]
        bins, overall = self._bin[chosen], Spread.of(gbs)
        hosts = np.split(gbs, np.searchsorted(self._host[chosen], range(1, len(self._hosts))))
        periods = [gbs[bins == number] for number in range(TIME_BINS * self._timed)]
        shares = (gbs * np.float32((_HISTOGRAM_BINS - 0.01) / (overall.max or 1))).astype(np.int64)
        return Bucket(
            communicator_class=communicator_class(like.ranks, like.nodes),
            operation=like.operation,
            size_bytes=size,
            ranks=like.ranks,
            nodes=like.nodes,
            seconds=float(self.total_us[size_number]) / 1e6,
            bandwidth=overall,
            by_host={h: Spread.of(v) for h, v in zip(self._hosts, hosts, strict=True) if len(v)},
            over_time=[Spread.of(values) if len(values) else None for values in periods],
            histogram=np.bincount(shares, minlength=_HISTOGRAM_BINS).tolist(),
        )
