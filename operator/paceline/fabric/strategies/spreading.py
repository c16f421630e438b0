"""The other half of Flow: pins large flows to paths, so that none has to share a link."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from paceline.api.paths import Pin
from paceline.fabric.flows import Link, Stream, Traffic
from paceline.fabric.strategies.flow import CLEARLY_BETTER

_CROWDED_AT = 0.5
_HASH_RANGE = 256  # the kernel's largest weight

Usable = Callable[[str, str], Sequence[str]]
"""The paths to which two nodes' flows may be pinned; none, if they must be left alone."""


@dataclass(frozen=True)
class Spreading:
    link: Link
    """The most crowded."""
    flows: int
    """How many share it."""
    pins: tuple[Pin, ...]


def spread(traffic: Traffic, healthy: Usable) -> Spreading | None:
    """Parts flows that share a healthy link while another has room."""
    crowded = {
        link: flows
        for link, flows in _sharing(traffic.flows).items()
        if flows > 1 and traffic.load_mbps[link] >= _CROWDED_AT * traffic.capacity_mbps
    }
    pairs = _by_pair(traffic.flows)
    movers = [flows for flows in pairs if crowded.keys() & _sharing(flows).keys()]
    if not movers:
        return None

    taken, pins = _sharing(flow for flows in pairs if flows not in movers for flow in flows), []
    most = 0
    for flows in sorted(movers, key=len, reverse=True):
        paths = healthy(flows[0].node, flows[0].peer)
        placed = _place(flows, paths, taken) if paths else flows
        taken += _sharing(placed)
        most = max(most, *(taken[link] for link in _sharing(placed)))
        if placed != flows:
            pins.append(_pin(placed, paths))
    link = max(crowded, key=crowded.__getitem__)
    worth_it = pins and most <= CLEARLY_BETTER * crowded[link]
    return Spreading(link, crowded[link], tuple(pins)) if worth_it else None


def reroute(traffic: Traffic, usable: Usable) -> tuple[Pin, ...]:
    """Places every flow as a path is drained, which would otherwise scatter its flows blindly.

    A flow whose acknowledgements wait in another's queue is slow too, so they get paths as well.
    """
    taken, pins = Counter[Link](), []
    # Those that can stay where they are choose first.
    for flows in sorted(_by_pair(traffic.flows), key=lambda f: f[0].path not in usable(*f[0][:2])):
        paths = usable(flows[0].node, flows[0].peer)
        placed = _place(flows, paths, taken) if paths else flows
        taken += _sharing(placed)
        if placed != flows:
            pins.append(_pin(placed, paths))
    for streams in _by_pair(traffic.acknowledgements):
        if paths := usable(streams[0].node, streams[0].peer):
            (first,) = _place(streams[:1], paths, taken)
            if (placed := [stream._replace(path=first.path) for stream in streams]) != streams:
                pins.append(_pin(placed, paths))
    return tuple(pins)


def _by_pair(streams: Sequence[Stream]) -> list[list[Stream]]:
    return [list(run) for _, run in groupby(streams, lambda stream: (stream.node, stream.peer))]


def _sharing(flows: Iterable[Stream]) -> Counter[Link]:
    return Counter(link for flow in flows for link in flow.links)


def _place(flows: list[Stream], paths: Sequence[str], taken: Counter[Link]) -> list[Stream]:
    """Each path takes one range of hashes, and so a run of one pair's flows."""

    def company(path: str) -> int:
        return max(taken[link] for link in flows[0]._replace(path=path).links)

    room, chosen = {path: company(path) for path in paths}, []
    for flow in flows:
        chosen.append(min(room, key=lambda path: (room[path], path != flow.path)))
        room[chosen[-1]] += 1
    runs = sorted(chosen, key=chosen.index)
    return [flow._replace(path=path) for flow, path in zip(flows, runs, strict=True)]


def _pin(flows: Sequence[Stream], paths: Sequence[str]) -> Pin:
    """Unused paths keep a sliver, since a group whose only member goes down is deleted."""
    borders = [(a.position + b.position) / 2 for a, b in pairwise(flows) if a.path != b.path]
    edges = [0, *(round(border * _HASH_RANGE) for border in borders), _HASH_RANGE]
    used = list(dict.fromkeys(flow.path for flow in flows))
    widths = [end - start for start, end in pairwise(edges)]
    spare = [(path, 1) for path in paths if path not in used]

    in_front = flows[0].position > 1 - flows[-1].position
    widths[0 if in_front else -1] -= len(spare)
    ranges = [(path, max(1, width)) for path, width in zip(used, widths, strict=True)]
    order, weights = zip(*(spare + ranges if in_front else ranges + spare), strict=True)
    return Pin(node=flows[0].node, peer=flows[0].peer, paths=order, weights=weights)
