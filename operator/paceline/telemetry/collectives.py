"""Which way a job's data-parallel collectives go, and what its ranks' probes have found."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from paceline.telemetry.draws import join_draws
from paceline.wire.links import Link
from paceline.wire.reconnect import NO_DRAWS, ReconnectRecord
from paceline.wire.records import MAX_AVOIDED_LINKS, CollectivesRecord

_SLOW_AT = 0.4
"""Of the usual link's rate."""
_LEAST_MBPS = 0.1


@dataclass(frozen=True)
class SlowLink:
    ranks: tuple[int, int]
    ring_nodes: int
    mbps: float
    step_ms: float
    """What a step's bytes take at that rate."""


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    time: int
    usual_mbps: float
    least_mbps: float
    usual_ms: float
    multipath_ms: float | None
    """What a step's bytes take on the usual link, and on the worst under `Multipath`."""
    is_troubled: bool
    """Between some two nodes, some connections were far worse than others."""
    slow_links: tuple[SlowLink, ...]
    """The slowest first."""


@dataclass(frozen=True, kw_only=True)
class CollectivesStep:
    obstacle: str = ""
    is_reducible: bool = False
    was_aided: bool = False
    multipath: bool = False
    avoided_links: tuple[tuple[int, int], ...] = ()
    probed: int = 0
    """The time of the last request that all ranks have answered."""
    probe: ProbeResult | None = None
    """None if that one measured no link."""
    reconnect: ReconnectRecord = NO_DRAWS

    @property
    def is_rerouted(self) -> bool:
        return self.multipath or bool(self.avoided_links)


def join_collectives(by_rank: Mapping[int, CollectivesRecord | None]) -> CollectivesStep | None:
    records = {rank: record for rank, record in by_rank.items() if record}
    if len(records) < len(by_rank):
        return None
    first, *others = every = records.values()
    probed = first.probe * all(record.probe == first.probe for record in others)
    links = [(rank, link) for rank, record in records.items() for link in record.links if probed]
    links = [(rank, link) for rank, link in links if link.peer in records]
    return CollectivesStep(
        obstacle=next((record.obstacle for record in every if record.obstacle), ""),
        is_reducible=all(record.is_reducible for record in every),
        was_aided=first.was_aided,
        multipath=first.multipath,
        avoided_links=first.avoided_links,
        probed=probed,
        probe=_summary(probed, links) if links else None,
        reconnect=join_draws([record.reconnect for record in every]),
    )


def _summary(time: int, measured: Sequence[tuple[int, Link]]) -> ProbeResult:
    links = list(_slowest_first(measured).values())
    usual = links[len(links) * 3 // 4]  # half of a small ring's may end at one slow node
    # A sender that is short of CPU must not hide what the other direction has shown.
    limited = _slowest_first((rank, link) for rank, link in measured if link.is_limited)
    slow = (
        SlowLink(ranks, link.ring_nodes, link.mbps, _ms(link, link.mbps))
        for ranks, link in limited.items()
        if link.mbps < _SLOW_AT * usual.mbps
    )
    every: Iterable[Link] = [link for _, link in measured]
    sprayed = (_ms(each, each.multipath_mbps) for each in every if each.multipath_mbps is not None)
    return ProbeResult(
        time=time,
        usual_mbps=usual.mbps,
        least_mbps=min(link.mbps for link in every),
        usual_ms=_ms(usual, usual.mbps) if usual.is_limited else 0.0,
        multipath_ms=max(sprayed, default=None),
        is_troubled=any(link.is_troubled for link in every),
        slow_links=tuple(slow)[:MAX_AVOIDED_LINKS],
    )


def _slowest_first(measured: Iterable[tuple[int, Link]]) -> dict[tuple[int, int], Link]:
    """A link is as fast as its slower direction."""
    links: dict[tuple[int, int], Link] = {}
    for rank, link in sorted(measured, key=lambda pair: (pair[1].mbps, pair[0])):
        links.setdefault((min(rank, link.peer), max(rank, link.peer)), link)
    return links


def _ms(link: Link, mbps: float) -> float:
    return round(link.step_bytes * 8e-3 / max(mbps, _LEAST_MBPS), 3)
