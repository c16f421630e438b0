"""Finds the large flows, and the links that they take.

A node knows which hash buckets are busy and what each uplink carries, but not what each bucket
does. So the flows' rates are fitted to the loads at both of their ends, which leaves nothing for a
stream of acknowledgements.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from paceline.wire.paths import PathReport

_LARGE_AT = 0.15
_ROUNDS_OF_FITTING = 20


class Link(NamedTuple):
    node: str
    path: str
    outbound: bool


class LargeFlow(NamedTuple):
    node: str
    peer: str
    position: float
    path: str

    @property
    def links(self) -> tuple[Link, Link]:
        return Link(self.node, self.path, True), Link(self.peer, self.path, False)


@dataclass(frozen=True)
class Traffic:
    flows: tuple[LargeFlow, ...]
    load_mbps: Mapping[Link, float]
    capacity_mbps: float

    @classmethod
    def of(cls, history: Mapping[str, Sequence[PathReport]], capacity_mbps: float) -> Self:
        """From each node's last few reports."""
        loads: defaultdict[Link, float] = defaultdict(float)
        rates: dict[LargeFlow, float] = {}
        for node, reports in history.items():
            for load in (load for report in reports for load in report.loads):
                loads[Link(node, load.path, True)] += load.sent_mbps / len(reports)
                loads[Link(node, load.path, False)] += load.received_mbps / len(reports)
            seen = Counter(bucket for report in reports for bucket in report.buckets)
            for bucket in reports[-1].buckets:
                if 2 * seen[bucket] > len(reports):
                    rates[LargeFlow(node, bucket.peer, bucket.position, bucket.path)] = 1.0

        for end in (0, 1) * _ROUNDS_OF_FITTING:
            totals: defaultdict[Link, float] = defaultdict(float)
            for flow, rate in rates.items():
                totals[flow.links[end]] += rate
            for flow, rate in rates.items():
                rates[flow] = rate and rate * loads[flow.links[end]] / totals[flow.links[end]]
        large = (flow for flow, rate in rates.items() if rate >= _LARGE_AT * capacity_mbps > 0)
        return cls(tuple(sorted(large)), loads, capacity_mbps)

    @property
    def most_flows_a_node(self) -> int:
        ends = Counter((link.node, link.outbound) for flow in self.flows for link in flow.links)
        return max(ends.values(), default=1)

    def sent_mbps(self, nodes: set[str]) -> float:
        return sum(m for link, m in self.load_mbps.items() if link.outbound and link.node in nodes)
