"""What a step would take if its gradients were summed in the network.

A ring of P ranks sends 2(P-1)/P of the gradients over each node's link, which tells the link's
rate. With aggregators, a node sends them once, and the aggregators' own links take every node's.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from paceline.telemetry.steps import Step
from paceline.wire.records import ReductionRecord

# What a rank's passes over a bucket come to, and a reduce and broadcast within a node.
_HOST_MBPS, _WITHIN_NODE_MBPS = 12_000, 4_000
_AGREEMENTS_A_BUCKET = 2


@dataclass(frozen=True)
class Ring:
    """One step on the ring, as the rank that came last saw it."""

    step_ms: float
    ranks: int
    latency_ms: float
    record: ReductionRecord

    @classmethod
    def of(cls, step: Step, latency_ms: float) -> "Ring":
        assert step.reduction, "only a step whose buckets were timed shows the ring"
        return cls(step.duration_ms, step.reduction.ranks or step.ranks, latency_ms, step.reduction)

    @property
    def busy_ms(self) -> float:
        return self.record.busy_ms

    @property
    def latency_share(self) -> float:
        return min(0.99, self.record.buckets * self.latency_ms / self.busy_ms)

    @property
    def link_mbps(self) -> float:
        sent = _megabits(sum(self.record.bucket_bytes)) * 2 * (self.ranks - 1) / self.ranks
        return 1000 * sent / (self.busy_ms * (1 - self.latency_share))

    @property
    def growth(self) -> float:
        """The gradients' size in fixed point, over their own."""
        return self.record.values * self.record.bits / 8 / sum(self.record.bucket_bytes)


@dataclass(frozen=True)
class Capacity:
    """What one aggregator has for this job."""

    link_mbps: float
    sum_mbps: float
    beside: str | None = None
    """The node of the job whose link it shares."""

    @property
    def mbps(self) -> float:
        return min(self.link_mbps, self.sum_mbps)


class Limit(Enum):
    NODE_LINKS = auto()
    AGGREGATOR_LINKS = auto()
    SUMMING = auto()


@dataclass(frozen=True)
class Forecast:
    step_ms: float
    exposed_ms: float
    limit: Limit


def with_aggregators(ring: Ring, capacities: Sequence[Capacity]) -> Forecast:
    """Each takes a share of the messages that is in proportion to its capacity."""
    nodes, total = ring.record.nodes, sum(capacity.mbps for capacity in capacities)
    hosted = Counter[str]()
    for capacity in capacities:
        if capacity.beside:
            hosted[capacity.beside] += round(capacity.mbps)
    # Such a node keeps a share of its own messages, and takes in that share of all the others'.
    load = 1 + (nodes - 2) * max(hosted.values(), default=0) / total
    by_cpu = all(capacity.sum_mbps < capacity.link_mbps for capacity in capacities)
    rates = {
        Limit.NODE_LINKS: ring.link_mbps,
        Limit.AGGREGATOR_LINKS: ring.link_mbps / load,
    }
    own = Limit.SUMMING if by_cpu else Limit.AGGREGATOR_LINKS
    rates[own] = min(rates.get(own, total), total / nodes)
    limit = min(rates, key=rates.__getitem__)

    s_a_megabit = ring.growth / rates[limit] + 1 / _HOST_MBPS
    s_a_megabit += (ring.ranks > nodes) / _WITHIN_NODE_MBPS
    return _forecast(ring, s_a_megabit, _AGREEMENTS_A_BUCKET * ring.latency_ms, limit)


def with_collnet(ring: Ring) -> Forecast:
    """Switches sum at line rate, and in the gradients' own format."""
    return _forecast(ring, 1 / ring.link_mbps, ring.latency_ms, Limit.NODE_LINKS)


def _forecast(ring: Ring, s_a_megabit: float, ms_a_bucket: float, limit: Limit) -> Forecast:
    """Buckets become ready as they did, and take their turns."""
    record, until = ring.record, 0.0
    fixed_ms = ms_a_bucket * record.buckets / len(record.bucket_bytes)
    for ready, size in zip(record.ready_ms, record.bucket_bytes, strict=True):
        until = max(until, ready) + 1000 * _megabits(size) * s_a_megabit + fixed_ms
    exposed_ms = until - record.ready_ms[-1]
    if not record.is_ddp:  # nothing says what waits for which bucket, so the share stays
        megabits = _megabits(sum(record.bucket_bytes))
        busy_ms = 1000 * megabits * s_a_megabit + ms_a_bucket * record.buckets
        exposed_ms = record.exposed_ms * busy_ms / ring.busy_ms
    return Forecast(ring.step_ms - record.exposed_ms + exposed_ms, exposed_ms, limit)


def _megabits(size_bytes: int) -> float:
    return size_bytes * 8 / 1e6
