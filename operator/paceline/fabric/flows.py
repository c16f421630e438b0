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

# A large flow has this share of the largest one's rate, and this of a path's.
_OF_THE_LARGEST, _OF_A_PATH = 0.25, 0.05
_ROUNDS_OF_FITTING = 20


class Link(NamedTuple):
    node: str
    path: str
    outbound: bool


class Stream(NamedTuple):
    node: str
    peer: str
    position: float
    path: str

    @property
    def links(self) -> tuple[Link, Link]:
        return Link(self.node, self.path, True), Link(self.peer, self.path, False)


@dataclass(frozen=True)
class Traffic:
    flows: tuple[Stream, ...]
    """The large ones."""
    acknowledgements: tuple[Stream, ...]
    """What comes back for them, between nodes with no large flow in that direction."""
    load_mbps: Mapping[Link, float]
    capacity_mbps: float

    @classmethod
    def of(cls, history: Mapping[str, Sequence[PathReport]], capacity_mbps: float) -> Self:
        """From each node's last few reports."""
        loads: defaultdict[Link, float] = defaultdict(float)
        rates: dict[Stream, float] = {}
        for node, reports in history.items():
            for load in (load for report in reports for load in report.loads):
                loads[Link(node, load.path, True)] += load.sent_mbps / len(reports)
                loads[Link(node, load.path, False)] += load.received_mbps / len(reports)
            buckets = [bucket for report in reports for bucket in report.buckets]
            seen = Counter((bucket.peer, bucket.position) for bucket in buckets)
            for place, path in {(b.peer, b.position): b.path for b in buckets}.items():
                if 3 * seen[place] > len(reports):
                    rates[Stream(node, *place, path)] = 1.0

        for end in (0, 1) * _ROUNDS_OF_FITTING:
            totals: defaultdict[Link, float] = defaultdict(float)
            for flow, rate in rates.items():
                totals[flow.links[end]] += rate
            for flow, rate in rates.items():
                rates[flow] = rate and rate * loads[flow.links[end]] / totals[flow.links[end]]
        least = max(_OF_THE_LARGEST * max(rates.values(), default=0), _OF_A_PATH * capacity_mbps)
        large = sorted(flow for flow, rate in rates.items() if rate >= least > 0)
        pairs = {(flow.node, flow.peer) for flow in large}
        back = (s for s in rates if (s.peer, s.node) in pairs and (s.node, s.peer) not in pairs)
        return cls(tuple(large), tuple(sorted(back)), loads, capacity_mbps)

    @property
    def most_flows_a_node(self) -> int:
        ends = Counter((link.node, link.outbound) for flow in self.flows for link in flow.links)
        return max(ends.values(), default=1)

    def sent_mbps(self, nodes: set[str]) -> float:
        return sum(m for link, m in self.load_mbps.items() if link.outbound and link.node in nodes)
