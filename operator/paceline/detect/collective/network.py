"""Says where slow transfers are slow."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from paceline.api.diagnosis import FindingKind, Loss
from paceline.detect.collective.faults import Fault, Span
from paceline.detect.collective.ring import Edge
from paceline.detect.collective.transfers import SlowGroup, evidence_of, loss_in
from paceline.telemetry.timeline import Timeline

_LOSSES: dict[Loss | None, str] = {
    Loss.BANDWIDTH: "large operations lose the most, so bandwidth is lost",
    Loss.LATENCY: "small operations lose as much as large ones, so latency is added",
}

_Placed = tuple[Fault, list[SlowGroup]]
EdgeFinder = Callable[[SlowGroup], Edge | None]


def network_faults(
    timeline: Timeline, groups: list[SlowGroup], find_edge: EdgeFinder, span: Span, cost_ms: float
) -> Iterator[Fault]:
    placed = _joined_at_a_host(_places(timeline, groups, find_edge))
    for fault, witnesses in placed:
        share = max(g.extra_ms for g in witnesses) / max(g.extra_ms for g in groups)
        loss = loss_in(witnesses)
        clauses = evidence_of(witnesses), fault.evidence, _LOSSES.get(loss)
        yield replace(
            fault,
            span=span,
            loss=loss,
            cost_ms=cost_ms * (share if len(placed) > 1 else 1),
            evidence="; ".join(filter(None, clauses)),
            involved_hosts=frozenset().union(*(group.hosts for group in witnesses)),
        )


def _places(timeline: Timeline, groups: list[SlowGroup], find_edge: EdgeFinder) -> list[_Placed]:
    """Small groups narrow a fault down best. A larger one that holds it has nothing to add."""
    placed: list[_Placed] = []
    unplaced: list[SlowGroup] = []
    for group in sorted(groups, key=lambda group: (not group.is_p2p, len(group.hosts))):
        fault = _place(timeline, group, find_edge)
        # A ring's ranks also end apart if they began apart, as after a slow smaller ring.
        ends = set(fault.hosts)
        if fault.likely and any(ends & g.hosts and not ends <= g.hosts for g in unplaced):
            fault = Fault(kind=FindingKind.NETWORK, cost_ms=0, evidence="")
        for number, (known, witnesses) in enumerate(placed):
            if set(known.hosts) <= group.hosts:
                # A longer ring knows the direction better than a pair does.
                if known.likely and len(group.hosts) > 2 and set(fault.hosts) == set(known.hosts):
                    known = fault
                placed[number] = known, [*witnesses, group]
                break
        else:
            if fault.processes:
                placed.append((fault, [group]))
            else:
                unplaced.append(group)
    unplaced = [g for g in unplaced if not any(g.hosts.intersection(f.hosts) for f, _ in placed)]
    unknown = Fault(kind=FindingKind.NETWORK, cost_ms=0, evidence="")
    return [*placed, (unknown, unplaced)] if unplaced else placed


def _place(timeline: Timeline, group: SlowGroup, find_edge: EdgeFinder) -> Fault:
    series = group.worst.series
    ends, likely, evidence = [], False, ""
    if series.is_p2p:
        one_sided = {s.members[0] for s in timeline.series if s.is_p2p and not s.whole}
        # Otherwise it may only be stuck behind a transfer whose other end has no log.
        if one_sided.isdisjoint(series.members):
            ends, evidence = series.members.tolist(), "that is from the send to its receive's end"
    elif series.nodes == 1 and series.size_bytes:
        ends, evidence = series.members.tolist(), "all of them are on this host"
    elif edge := find_edge(group):
        ends, likely = [edge.sender, edge.receiver], True
        evidence = (
            f"this link's receiver ends {edge.spread_ms:.1f} ms a step after the ring's first"
        )
    elif len(group.hosts) == 2:
        first = {
            timeline.processes[member].host: member for member in series.members[::-1].tolist()
        }
        ends, likely, evidence = sorted(first.values()), True, "it joins only these two hosts"
    processes = tuple(timeline.processes[end] for end in ends)
    return Fault(
        kind=FindingKind.NETWORK, processes=processes, likely=likely, cost_ms=0, evidence=evidence
    )


def _joined_at_a_host(placed: list[_Placed]) -> list[_Placed]:
    """Links to two or more hosts that all end at one are that host's doing."""
    links = [fault for fault, _ in placed if len(fault.hosts) == 2]
    if len({frozenset(link.hosts) for link in links}) < 2 or len(links) < len(placed):
        return placed
    shared = set.intersection(*(set(link.hosts) for link in links))
    if not shared:
        return placed
    on_it = {p for link in links for p in link.processes if p.host in shared}
    fault = replace(
        links[0],
        processes=tuple(sorted(on_it)),
        likely=all(link.likely for link in links),
        evidence=f"{len(links)} slow links all end at this host",
    )
    return [(fault, [group for _, groups in placed for group in groups])]
