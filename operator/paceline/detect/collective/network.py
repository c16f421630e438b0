"""Says where slow transfers are slow."""

from collections.abc import Iterator
from dataclasses import replace

from paceline.api.diagnosis import FindingKind, Loss
from paceline.detect.collective.faults import Fault, Span
from paceline.detect.collective.reference import Reference
from paceline.detect.collective.ring import Edge, slow_edge
from paceline.detect.collective.transfers import Group, evidence_of, loss_in, slow_groups
from paceline.telemetry.nccl.timeline import Timeline

_LEAST_BREAK = 0.05
_LOSSES: dict[Loss | None, str] = {
    Loss.BANDWIDTH: "large operations lose the most, so bandwidth is lost",
    Loss.LATENCY: "small operations lose as much as large ones, so latency is added",
}

_Placed = tuple[Fault, list[Group]]


def network_faults(
    timeline: Timeline, reference: Reference, span: Span, cost_ms: float
) -> Iterator[Fault]:
    groups = slow_groups(timeline, reference, span)
    if groups and all(group.may_be_waiting for group in groups):
        evidence = f"{evidence_of(groups)}, but a rank that may be late has no record of it"
        yield Fault(kind=FindingKind.COMPUTE, span=span, cost_ms=cost_ms, evidence=evidence)
        return
    groups = [group for group in groups if not group.may_be_waiting]

    placed = _joined_at_a_host(_places(timeline, groups))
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


def _places(timeline: Timeline, groups: list[Group]) -> list[_Placed]:
    """Small groups narrow a fault down best. A larger one that holds it has nothing to add."""
    placed: list[_Placed] = []
    unplaced = []
    for group in sorted(groups, key=lambda group: (not group.is_p2p, len(group.hosts))):
        fault = _place(timeline, group)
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
    unplaced = [g for g in unplaced if not any(set(f.hosts) <= g.hosts for f, _ in placed)]
    unknown = Fault(kind=FindingKind.NETWORK, cost_ms=0, evidence="")
    return [*placed, (unknown, unplaced)] if unplaced else placed


def _place(timeline: Timeline, group: Group) -> Fault:
    series = group.worst.series
    ends, likely, evidence = [], False, ""
    if series.is_p2p:
        one_sided = {m.members[0] for m in timeline.series if m.is_p2p and len(m.members) == 1}
        # Otherwise it may only be stuck behind a transfer whose other end has no log.
        if one_sided.isdisjoint(series.members):
            ends, evidence = series.members.tolist(), "that is from the send to its receive's end"
    elif series.nodes == 1:
        ends, evidence = series.members.tolist(), "all of them are on this host"
    elif edge := _break_in_ring(timeline, group):
        ends, likely = [edge.sender, edge.receiver], True
        evidence = f"ranks' times break by {edge.jump_ms:.1f} ms at this link of the ring"
    processes = tuple(timeline.processes[end] for end in ends)
    return Fault(
        kind=FindingKind.NETWORK, processes=processes, likely=likely, cost_ms=0, evidence=evidence
    )


def _break_in_ring(timeline: Timeline, group: Group) -> Edge | None:
    """Without timestamps, ranks that leave each operation as unevenly as they entered it show a
    break only in the fault's first step."""
    finishing = [(slowed.series, slowed.finishes_later_ms) for slowed in group.slowed]
    lasting = [(slowed.series, slowed.members_extra_ms) for slowed in group.slowed]
    at_onset = [(slowed.series, slowed.at_onset_ms) for slowed in group.slowed]
    views = (finishing, 1), (lasting, 1), (at_onset, 2)
    edges = filter(None, (slow_edge(timeline, times, caution) for times, caution in views))
    return next((edge for edge in edges if edge.jump_ms >= _LEAST_BREAK * group.extra_ms), None)


def _joined_at_a_host(placed: list[_Placed]) -> list[_Placed]:
    """Links to three or more hosts that all end at one are that host's doing."""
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
        likely=any(link.likely for link in links),
        evidence=f"{len(links)} slow links all end at this host",
    )
    return [(fault, [group for _, groups in placed for group in groups])]
