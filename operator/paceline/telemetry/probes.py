"""Compares the links that a job's ranks have probed with one another.

A link is compared only with its like: with the others of its process group, or, where those are
too few, with all that have the same backend and the same number of rails.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from paceline.wire.links import Link, Use
from paceline.wire.records import MAX_AVOIDED_LINKS

SLOW_AT = 0.4
"""The share of the usual rate under which a link is slow."""
MAX_TROUBLED_LINKS = 256

_LEAST_MBPS = 0.1
_LEAST_LINKS_COMPARED = 3
_ALIKE_WITHIN = 2
"""Slow links whose rates differ by less than this factor may have one cause."""
_NEGLIGIBLE_CHANCE = 1e-6
"""That a sound link's connections all draw slow paths. A large job's probe has 1,000 links."""


@dataclass(frozen=True)
class SlowLink:
    """A link that the network holds far below the usual rate."""

    ranks: tuple[int, int]
    ring_nodes: int
    mbps: float
    step_ms: float
    """What a step's bytes take at that rate. 0 if they are not known."""
    group: str = ""
    use: Use = "ring"
    has_trees: bool = False
    """Whether its group's all-reduces may take NCCL's trees."""
    usual_mbps: float | None = None
    """The rate of the links that it was compared with. Older recordings have only the job's."""
    stands_out: bool = False
    """Whether the layout of the fabric, such as a cut between two racks, cannot explain it."""

    @property
    def rate_share(self) -> float:
        """Its rate over the usual one."""
        return self.mbps / self.usual_mbps if self.usual_mbps else 1.0


@dataclass(frozen=True)
class TroubledLink:
    """A link on which some connections were far slower than the others, in either direction."""

    ranks: tuple[int, int]
    group: str
    use: Use
    connections: int
    slow_connections: int
    step_ms: float = 0.0
    """What a step's bytes take on the slow connections' path. 0 if that is not known."""
    rate_share: float = 1.0
    """A slow connection's rate over a sound one's."""


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    """One probe of the whole job. The rates are those of the kind of link that carries most."""

    time: int
    usual_mbps: float
    least_mbps: float
    usual_ms: float
    """What a step's bytes take on the usual link. 0 if a lack of CPU has set its rate."""
    multipath_ms: float | None
    """What they take on the worst link under `Multipath`."""
    is_troubled: bool
    """Between some two nodes, some connections were far worse than others."""
    slow_links: tuple[SlowLink, ...]
    """The slowest first."""
    troubled_links: tuple[TroubledLink, ...] = ()
    """Those with the largest share of slow connections first, up to `MAX_TROUBLED_LINKS`."""


class _Reading(NamedTuple):
    """One direction of a link."""

    ranks: tuple[int, int]
    """The lower first."""
    link: Link
    is_local: bool
    """Whether both ends are pods on one machine, which says nothing about the fabric."""

    @property
    def identity(self) -> object:
        return self.ranks, self.link.group, self.link.use

    @property
    def kind(self) -> object:
        """Links of one kind are equally quick on a healthy, even fabric."""
        return self.link.backend, self.link.rails, self.link.use == "transfers"


def compare_links(
    time: int, measured: Iterable[tuple[int, Link]], node_of: Mapping[int, str]
) -> ProbeResult:
    """Sums up a probe.

    Args:
        measured: Each link, with the rank that has measured it. There must be at least one.
        node_of: The machine of each rank, where that is known.
    """
    readings = sorted(
        (_reading(rank, link, node_of) for rank, link in measured),
        key=lambda reading: (reading.link.mbps, reading.ranks, reading.link.group),
    )
    by_kind = defaultdict[object, list[_Reading]](list)
    for reading in readings:
        by_kind[reading.kind].append(reading)
    slow = [link for like in by_kind.values() for link in _slow_links(like)]
    slow.sort(key=lambda link: (link.mbps, -link.step_ms))

    heaviest = max(readings, key=lambda reading: reading.link.step_bytes)
    usual = _usual(by_kind[heaviest.kind])
    sprayed_ms = (
        _time_ms(link.step_bytes, link.multipath_mbps)
        for _, link, _ in readings
        if link.multipath_mbps is not None
    )
    return ProbeResult(
        time=time,
        usual_mbps=usual.mbps,
        least_mbps=by_kind[heaviest.kind][0].link.mbps,
        usual_ms=_time_ms(heaviest.link.step_bytes, usual.mbps) if usual.is_limited else 0.0,
        multipath_ms=max(sprayed_ms, default=None),
        is_troubled=any(reading.link.is_troubled for reading in readings),
        slow_links=_most_costly(slow),
        troubled_links=_troubled_links(readings),
    )


def _reading(rank: int, link: Link, node_of: Mapping[int, str]) -> _Reading:
    is_local = rank in node_of and node_of[rank] == node_of.get(link.peer)
    return _Reading((min(rank, link.peer), max(rank, link.peer)), link, is_local)


def _slower_directions(readings: Iterable[_Reading]) -> list[_Reading]:
    """One reading for each link. Here and below, readings come with the slowest first."""
    links: dict[object, _Reading] = {}
    for reading in readings:
        links.setdefault(reading.identity, reading)
    return list(links.values())


def _usual(readings: Sequence[_Reading]) -> Link:
    """The link at the upper quartile, since half of a small ring's may end at one slow node."""
    links = _slower_directions(readings)
    links = [each for each in links if not each.is_local] or links
    return links[len(links) * 3 // 4].link


def _slow_links(like: Sequence[_Reading]) -> Iterator[SlowLink]:
    by_group = defaultdict[str, list[_Reading]](list)
    for reading in like:
        by_group[reading.link.group].append(reading)
    usual_of_kind = _usual(like)
    for own in by_group.values():
        has_enough = len({reading.ranks for reading in own}) >= _LEAST_LINKS_COMPARED
        usual_mbps = (_usual(own) if has_enough else usual_of_kind).mbps
        slow = [reading for reading in own if reading.link.mbps < SLOW_AT * usual_mbps]
        # A sender that is short of CPU must not hide what the other direction has shown.
        limited = _slower_directions(reading for reading in slow if reading.link.is_limited)
        for ranks, link, _ in _beyond_bad_luck(limited, own)[:MAX_AVOIDED_LINKS]:
            found = SlowLink(
                ranks=ranks,
                ring_nodes=link.ring_nodes,
                mbps=link.mbps,
                step_ms=_time_ms(link.step_bytes, link.mbps),
                group=link.group,
                use=link.use,
                has_trees=link.has_trees,
                usual_mbps=usual_mbps,
            )
            is_comparable = has_enough and link.use != "transfers"
            yield replace(found, stands_out=is_comparable and _has_one_place(found, own))


def _beyond_bad_luck(slow: Sequence[_Reading], group: Sequence[_Reading]) -> list[_Reading]:
    """The slow links that cannot merely have drawn slow paths, which the group's others share.

    Over TCP, all of a link's connections must draw one for that. On NCCL a single one is enough.
    """
    slow_ranks = {reading.ranks for reading in slow}
    others = [reading.link for reading in group if reading.ranks not in slow_ranks]
    connections = sum(link.connections for link in others)
    slow_share = sum(link.slow_connections for link in others) / max(1, connections)
    ranks_on_slow_paths = {
        rank
        for ranks, link, _ in group
        if link.is_troubled and link.slow_connections
        for rank in ranks
    }

    def may_be_unlucky(reading: _Reading) -> bool:
        if reading.link.backend == "nccl":
            return not ranks_on_slow_paths.isdisjoint(reading.ranks)
        chance = slow_share**reading.link.connections
        return reading.link.connections > 0 and chance > _NEGLIGIBLE_CHANCE

    return [reading for reading in slow if not may_be_unlucky(reading)]


def _has_one_place(link: SlowLink, readings: Sequence[_Reading]) -> bool:
    """Whether all the links that are about as slow as this one end at one node.

    A ring crosses any cut of the fabric at least twice. So links that are alike and lie apart are
    taken for a slower tier of the fabric, and a single one for a fault.
    """
    least_mbps, most_mbps = link.mbps / _ALIKE_WITHIN, link.mbps * _ALIKE_WITHIN
    alike = (each.ranks for each in readings if least_mbps <= each.link.mbps <= most_mbps)
    return bool(set(link.ranks).intersection(*alike))


def _most_costly(slow: Sequence[SlowLink]) -> tuple[SlowLink, ...]:
    """As many as a directive can name, in the given order."""
    kept = set(sorted(slow, key=lambda link: -link.step_ms)[:MAX_AVOIDED_LINKS])
    return tuple(link for link in slow if link in kept)


def _troubled_links(readings: Sequence[_Reading]) -> tuple[TroubledLink, ...]:
    """Each by its worse direction, since a connection that is slow either way is slow."""
    troubled = sorted(
        (reading for reading in readings if reading.link.slow_connections),
        key=lambda reading: -reading.link.slow_connections / max(1, reading.link.connections),
    )
    return tuple(map(_troubled_link, _slower_directions(troubled)[:MAX_TROUBLED_LINKS]))


def _troubled_link(reading: _Reading) -> TroubledLink:
    ranks, link, _ = reading
    counted = TroubledLink(ranks, link.group, link.use, link.connections, link.slow_connections)
    sound_connections = link.connections - link.slow_connections
    if not (link.is_troubled and sound_connections and 0 < link.slow_mbps < link.mbps):
        return counted
    slow_mbps = link.slow_mbps / link.slow_connections
    sound_mbps = (link.mbps - link.slow_mbps) / sound_connections
    return replace(
        counted,
        step_ms=_time_ms(link.step_bytes, link.slow_mbps),
        rate_share=round(min(1, slow_mbps / sound_mbps), 3),
    )


def _time_ms(size_bytes: int, mbps: float) -> float:
    return round(size_bytes * 8e-3 / max(mbps, _LEAST_MBPS), 3)
