"""Which way a job's collectives go, and what its ranks' last probe has found."""

from collections.abc import Mapping
from dataclasses import dataclass

from paceline.telemetry.draws import join_draws
from paceline.telemetry.probes import ProbeResult, compare_links
from paceline.wire.directive import MAX_GROUPS
from paceline.wire.reconnect import NO_DRAWS, ReconnectRecord
from paceline.wire.records import CollectivesRecord


@dataclass(frozen=True, kw_only=True)
class CollectivesStep:
    obstacle: str = ""
    """Why the job can be neither probed nor rerouted."""
    keeps_bits: bool = False
    """Whether any rank asks for deterministic algorithms, so that sums must keep their order."""
    unmovable: tuple[tuple[str, str], ...] = ()
    """Each process group that can take no other route, with the reason."""
    is_reducible: bool = False
    was_aided: bool = False
    multipath: bool = False
    avoided_links: tuple[tuple[int, int], ...] = ()
    probed: int = 0
    """The time of the last request that all ranks have answered."""
    probe: ProbeResult | None = None
    """None if that one measured no link, or while some ranks have answered a later one."""
    reconnect: ReconnectRecord = NO_DRAWS

    @property
    def is_rerouted(self) -> bool:
        """Whether a route hides a fault of the job's own links from its steps."""
        return self.multipath or bool(self.avoided_links)


def join_collectives(
    by_rank: Mapping[int, CollectivesRecord | None],
    node_of: Mapping[int, str],
    before: CollectivesStep | None,
) -> CollectivesStep | None:
    """None unless every rank has a record. `before` is what the step before has come to."""
    records = {rank: record for rank, record in by_rank.items() if record}
    if len(records) < len(by_rank):
        return None
    every = list(records.values())
    unmovable = dict(pair for record in every for pair in record.unmovable)
    return CollectivesStep(
        obstacle=next((record.obstacle for record in every if record.obstacle), ""),
        keeps_bits=any(record.keeps_bits for record in every),
        unmovable=tuple(sorted(unmovable.items()))[:MAX_GROUPS],
        is_reducible=all(record.is_reducible for record in every),
        was_aided=every[0].was_aided,
        multipath=every[0].multipath,
        avoided_links=every[0].avoided_links,
        probed=min(record.probe for record in every),
        probe=_join_probe(records, node_of, before.probe if before else None),
        reconnect=join_draws([record.reconnect for record in every]),
    )


def _join_probe(
    records: Mapping[int, CollectivesRecord], node_of: Mapping[int, str], known: ProbeResult | None
) -> ProbeResult | None:
    """Every record repeats the last probe, whose links are compared only once."""
    time, *other_times = {record.probe for record in records.values()}
    if other_times or not time:
        return None
    if known and known.time == time:
        return known
    links = [
        (rank, link)
        for rank, record in records.items()
        for link in record.links
        if link.peer in records
    ]
    return compare_links(time, links, node_of) if links else None
