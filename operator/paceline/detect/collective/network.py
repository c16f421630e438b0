"""Says where slow transfers are slow, and in what way."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from paceline.api.diagnosis import FindingKind, Loss
from paceline.detect.collective.faults import Fault, Span
from paceline.detect.collective.late import describe
from paceline.detect.collective.reference import Reference
from paceline.detect.collective.ring import Edge, slow_edge
from paceline.detect.collective.series import typical, zeroed
from paceline.telemetry.nccl.operations import Floats
from paceline.telemetry.nccl.timeline import Meeting, Timeline

_WORTH_NAMING = 0.2
"""Of the worst group's extra time."""
_CLEARLY_SLOWER = 0.1
_LEAST_BREAK = 0.05
_SIZES_APART = 4


@dataclass(frozen=True)
class _Slowed:
    meeting: Meeting
    healthy_ms: float
    extra_ms: float
    members_extra_ms: Floats
    at_onset_ms: Floats
    """The same, in the fault's first step alone."""
    finishes_later_ms: Floats
    """Than outside the fault, so that clock differences drop out."""
    whole: bool


@dataclass(frozen=True)
class _Group:
    """A communicator, or the transfers from one rank to another."""

    slowed: list[_Slowed]
    hosts: frozenset[str]

    @property
    def extra_ms(self) -> float:
        return sum(slowed.extra_ms for slowed in self.slowed)

    @property
    def worst(self) -> _Slowed:
        return max(self.slowed, key=lambda slowed: slowed.extra_ms)

    @property
    def is_p2p(self) -> bool:
        return self.slowed[0].meeting.is_p2p

    @property
    def may_be_waiting(self) -> bool:
        """A wait for a rank with no log shows in one operation. A slow link shows in them all."""
        risen = [s for s in self.slowed if s.extra_ms > self.worst.extra_ms / 8]
        return not self.worst.whole and len(risen) < 2


_Placed = tuple[Fault, list[_Group]]


def slow_transfer_ms(timeline: Timeline, reference: Reference) -> Floats:
    """By step, the most that any process's transfers took beyond their healthy time."""
    extra = np.zeros((len(timeline.processes), len(timeline.steps)), np.float32)
    for meeting, healthy_ms in zip(timeline.meetings, reference.transfer_ms, strict=True):
        extra[meeting.members] += zeroed(meeting.transfer_ms - healthy_ms)
    return np.asarray(extra.max(axis=0))


def network_faults(
    timeline: Timeline, reference: Reference, span: Span, cost_ms: float
) -> Iterator[Fault]:
    groups = _slow_groups(timeline, reference, span)
    if groups and all(group.may_be_waiting for group in groups):
        evidence = f"{_evidence(groups)}, but a rank that may be late has no record of it"
        yield Fault(kind=FindingKind.COMPUTE, span=span, cost_ms=cost_ms, evidence=evidence)
        return
    groups = [group for group in groups if not group.may_be_waiting]

    placed = _joined_at_a_host(_places(timeline, groups))
    for fault, witnesses in placed:
        share = max(g.extra_ms for g in witnesses) / max(g.extra_ms for g in groups)
        loss = _loss(witnesses)
        clauses = _evidence(witnesses), fault.evidence, _LOSSES.get(loss)
        yield replace(
            fault,
            span=span,
            loss=loss,
            cost_ms=cost_ms * (share if len(placed) > 1 else 1),
            evidence="; ".join(filter(None, clauses)),
            involved_hosts=frozenset().union(*(group.hosts for group in witnesses)),
        )


def _slow_groups(timeline: Timeline, reference: Reference, span: Span) -> list[_Group]:
    by_group = defaultdict(list)
    for number, meeting in enumerate(timeline.meetings):
        healthy_ms = reference.transfer_ms[number]
        extra_ms = float(typical(meeting.transfer_ms[span.columns])) - healthy_ms
        if not np.isnan(extra_ms):
            members = meeting.time_ms[:, span.columns] - reference.time_ms[number][:, None]
            whole = bool(typical(meeting.whole[span.columns]) > 0.5)
            direction = meeting.members[0] if meeting.is_p2p else None
            later_ms = _finishes_later_ms(meeting, span)
            slowed = _Slowed(
                meeting, healthy_ms, extra_ms, typical(members), members[:, 0], later_ms, whole
            )
            by_group[meeting.group, direction].append(slowed)

    groups = [
        _Group(slowed, frozenset(timeline.processes[m].host for m in slowed[0].meeting.members))
        for slowed in by_group.values()
        if sum(s.extra_ms for s in slowed) > _CLEARLY_SLOWER * sum(s.healthy_ms for s in slowed)
    ]
    worst_ms = max((group.extra_ms for group in groups), default=0)
    worst_p2p_ms = max((group.extra_ms for group in groups if group.is_p2p), default=0)

    def worth_naming(group: _Group) -> bool:
        if not group.is_p2p:
            return group.extra_ms >= _WORTH_NAMING * worst_ms
        # A transfer names its link for sure, so it counts where a ring shows far more. But it holds
        # up the transfers that share its kernel, so it must be near the worst of them.
        beyond_noise = min(_WORTH_NAMING * worst_ms, max(worst_ms / 20, group.worst.healthy_ms))
        return group.extra_ms >= max(beyond_noise, worst_p2p_ms / 3)

    return list(filter(worth_naming, groups))


def _finishes_later_ms(meeting: Meeting, span: Span) -> Floats:
    outside = meeting.finish_ms.copy()
    outside[:, span.columns] = np.nan
    return (typical(meeting.finish_ms[:, span.columns]) - typical(outside)) * meeting.per_step


def _places(timeline: Timeline, groups: list[_Group]) -> list[_Placed]:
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


def _place(timeline: Timeline, group: _Group) -> Fault:
    meeting = group.worst.meeting
    ends, likely, evidence = [], False, ""
    if meeting.is_p2p:
        one_sided = {m.members[0] for m in timeline.meetings if m.is_p2p and len(m.members) == 1}
        # Otherwise it may only be stuck behind a transfer whose other end has no log.
        if one_sided.isdisjoint(meeting.members):
            ends, evidence = meeting.members.tolist(), "that is from the send to its receive's end"
    elif meeting.nodes == 1:
        ends, evidence = meeting.members.tolist(), "all of them are on this host"
    elif edge := _break_in_ring(timeline, group):
        ends, likely = [edge.sender, edge.receiver], True
        evidence = f"ranks' times break by {edge.jump_ms:.1f} ms at this link of the ring"
    processes = tuple(timeline.processes[end] for end in ends)
    return Fault(
        kind=FindingKind.NETWORK, processes=processes, likely=likely, cost_ms=0, evidence=evidence
    )


def _break_in_ring(timeline: Timeline, group: _Group) -> Edge | None:
    """Without timestamps, ranks that leave each operation as unevenly as they entered it show a
    break only in the fault's first step."""
    finishing = [(slowed.meeting, slowed.finishes_later_ms) for slowed in group.slowed]
    lasting = [(slowed.meeting, slowed.members_extra_ms) for slowed in group.slowed]
    at_onset = [(slowed.meeting, slowed.at_onset_ms) for slowed in group.slowed]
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


_LOSSES: dict[Loss | None, str] = {
    Loss.BANDWIDTH: "large operations lose the most, so bandwidth is lost",
    Loss.LATENCY: "small operations lose as much as large ones, so latency is added",
}


def _loss(groups: list[_Group]) -> Loss | None:
    """Added latency costs every operation alike, and lost bandwidth costs by the byte."""
    for group in sorted(groups, key=lambda group: -group.extra_ms):
        alike = [s for s in group.slowed if s.meeting.operation == group.worst.meeting.operation]
        small, *_, large = sorted(alike * 2, key=lambda slowed: slowed.meeting.size_bytes)
        if large.meeting.size_bytes >= _SIZES_APART * max(1, small.meeting.size_bytes):
            each_small, each_large = (s.extra_ms / s.meeting.per_step for s in (small, large))
            return Loss.LATENCY if each_small > each_large / 2 else Loss.BANDWIDTH
    return None


def _evidence(groups: list[_Group]) -> str:
    worst = max(groups, key=lambda group: (group.is_p2p, group.extra_ms)).worst
    healthy, extra = (ms / worst.meeting.per_step for ms in (worst.healthy_ms, worst.extra_ms))
    who = "" if worst.meeting.is_p2p else " even on its quickest rank"
    return (
        f"{describe(worst.meeting)} takes {healthy + extra:.1f} ms{who}, "
        f"against {healthy:.1f} ms when healthy"
    )
