"""Says where a network fault is, by what the ranks have measured of their own links."""

from collections.abc import Mapping, Sequence

from paceline.api.diagnosis import Extent, Finding
from paceline.telemetry.group_waits import GroupWaits
from paceline.telemetry.probes import ProbeResult, SlowLink
from paceline.telemetry.sources.base import Host
from paceline.wire.links import rate_in_words

MOST_PATHS = 8
"""A probe has all of a link's paths, where the job's one connection has one."""

_ALIKE = 0.6
_WAITED_SHARE = 0.25
"""Of a fault's cost, for which a group must wait if that alone is to show that a link matters."""


def paying_links(probe: ProbeResult, finding: Finding) -> list[SlowLink]:
    """The slow links at the finding's place, and others that could cost the job as much."""
    named, cost_ms = set(finding.ranks), finding.cost_ms or 0

    def is_named(link: SlowLink) -> bool:
        if finding.extent is Extent.NODE:
            return not named.isdisjoint(link.ranks)
        return named.issuperset(link.ranks)

    def pays(link: SlowLink) -> bool:
        if link.use != "ring" or not link.step_ms:
            return is_named(link)
        return _could_cost(link, cost_ms) and (is_named(link) or _is_reachable(link))

    return list(filter(pays, probe.slow_links))


def place(
    finding: Finding, probe: ProbeResult, waits: GroupWaits, hosts: Mapping[int, Host]
) -> Finding | None:
    """The finding at the place that the probe shows. None if the probe does not explain it."""
    cost_ms = finding.cost_ms or 0
    if links := _explaining_links(probe, finding, waits):
        return place_on_links(finding, links, probe, hosts)
    if probe.is_troubled and probe.usual_ms < cost_ms:
        return place_on_paths(finding)
    if probe.usual_ms * MOST_PATHS >= cost_ms and probe.least_mbps >= _ALIKE * probe.usual_mbps:
        evidence = f"the ranks measure about {rate_in_words(probe.usual_mbps)} on every link"
        return _at_no_host(finding, Extent.FABRIC, evidence)
    return None


def place_on_paths(finding: Finding) -> Finding:
    evidence = "between the same nodes, some connections are far slower than others"
    return _at_no_host(finding, Extent.PATHS, evidence)


def place_on_links(
    finding: Finding, links: Sequence[SlowLink], probe: ProbeResult, hosts: Mapping[int, Host]
) -> Finding:
    """On the node at which all these links end, if there are several. Otherwise on the first."""
    slowest = links[0]
    rate, usual = map(rate_in_words, (slowest.mbps, slowest.usual_mbps or probe.usual_mbps))
    pods = {frozenset(hosts[rank].pod for rank in link.ranks) for link in links}
    if len(pods) > 1 and (shared := frozenset.intersection(*pods)):
        if finding.port:
            return finding.replace(extent=Extent.NODE)
        ends = {rank for link in links for rank in link.ranks if hosts[rank].pod in shared}
        evidence = f"the ranks measure {rate} on its links, against {usual}"
        return _at(finding, Extent.NODE, tuple(sorted(ends)), hosts, evidence)

    # Counters name one end of a link at most. Since that node's other links are quick, both count.
    evidence = f"the ranks measure {rate} on this link, against {usual}"
    placed = _at(finding, Extent.LINK, slowest.ranks, hosts, evidence)
    port_node, _, _ = (finding.port or "").partition("/")
    return placed if port_node in placed.nodes else placed.replace(port=None)


def _explaining_links(probe: ProbeResult, finding: Finding, waits: GroupWaits) -> list[SlowLink]:
    """A ring's bytes show what a link costs. Elsewhere, the group must be seen to wait."""
    paying, cost_ms = paying_links(probe, finding), finding.cost_ms or 0

    def is_waited_for(link: SlowLink) -> bool:
        if not _is_reachable(link) or (link.step_ms and not _could_cost(link, cost_ms)):
            return False
        return (waits.least_ms(link.group, link.use) or 0) > _WAITED_SHARE * cost_ms

    links = [link for link in probe.slow_links if link in paying or is_waited_for(link)]
    # A pipeline's stages wait for transfers whatever the fault, so that is the weakest sign.
    return [link for link in links if link.use != "transfers"] or links


def _is_reachable(link: SlowLink) -> bool:
    """A job that trains has no dead link. If the probe finds one, a firewall has stopped it."""
    return link.mbps > 0


def _could_cost(link: SlowLink, cost_ms: float) -> bool:
    return link.step_ms * MOST_PATHS >= cost_ms


def _at_no_host(finding: Finding, extent: Extent, evidence: str) -> Finding:
    if finding.port:  # the NIC's own counters know better
        return finding.replace(extent=extent)
    return _at(finding, extent, (), {}, evidence)


def _at(
    finding: Finding,
    extent: Extent,
    ranks: tuple[int, ...],
    hosts: Mapping[int, Host],
    evidence: str,
) -> Finding:
    places = list(dict.fromkeys(hosts[rank] for rank in ranks))
    return finding.replace(
        extent=extent,
        ranks=ranks,
        pods=tuple(host.pod for host in places),
        nodes=tuple(host.node for host in places),
        likely=None,
        evidence=evidence,
    )
