"""Places a network fault by what the ranks have measured of their own links.

While their collectives go another way, steps no longer show the fault. The probes then say how
long it lasts.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from paceline.api.diagnosis import Extent, Finding, FindingKind
from paceline.api.policy import StragglerPolicySpec
from paceline.detect.base import Candidate, Detection, Detector, Prior, unchanged
from paceline.telemetry.probes import ProbeResult, SlowLink
from paceline.telemetry.sources.base import Host
from paceline.telemetry.store import Telemetry

# A probe has all of a link's paths, where the job's one connection has one.
_MOST_PATHS = 8
_ALIKE, _WORSE = 0.6, 2


class ProbeDetector:
    """It stands in for another detector's `Network` findings, and leaves it the rest."""

    def __init__(self, by_waits: Detector) -> None:
        self._by_waits = by_waits

    def owns(self, finding: Finding) -> bool:
        return self._by_waits.owns(finding)

    def detect(
        self, telemetry: Telemetry, prior: Prior, policy: StragglerPolicySpec, now: datetime
    ) -> Detection | None:
        seen, window = self._by_waits.detect(telemetry, prior, policy, now), telemetry.window
        known = [finding for finding in prior.findings if finding.kind is FindingKind.NETWORK]
        route = window.steps[-1].collectives if window else None
        if not seen:
            return None
        others = [c for c in seen.candidates if c.finding.kind is not FindingKind.NETWORK]
        network = [c for c in seen.candidates if c.finding.kind is FindingKind.NETWORK]
        if not (window and route):  # silence proves nothing
            probed = any(finding.extent for finding in known)
            return replace(seen, candidates=[*others, *unchanged(known)]) if probed else seen

        if route.is_rerouted:
            network = list(_lasting([*known, *prior.quiet], route.probe, window.hosts, now))
        elif len(known) == 1:
            network = _followed(known[0], network, route.probe, window.hosts)
        elif route.was_aided:
            network = [_against_the_baseline(candidate, seen) for candidate in network]
        return replace(seen, candidates=[*others, *network])


def paying_links(probe: ProbeResult, finding: Finding) -> list[SlowLink]:
    """The slow ones that are slow enough to cost the job what it has lost."""
    return [
        link for link in probe.slow_links if link.step_ms * _MOST_PATHS >= (finding.cost_ms or 0)
    ]


def _against_the_baseline(candidate: Candidate, seen: Detection) -> Candidate:
    """Beside the steps that a remedy has sped up, the job's own look slow."""
    pace, baseline, cost_ms = seen.pace, seen.baseline, candidate.finding.cost_ms or 0
    if not (pace and baseline and pace.slow_at_times):
        return replace(candidate, opens=False)
    lost_ms = round(pace.step_ms - baseline.step_ms)
    finding = candidate.finding.replace(cost_ms=max(0, min(cost_ms, lost_ms)))
    return Candidate(finding, opens=cost_ms / _WORSE <= lost_ms <= cost_ms * _WORSE)


def _followed(
    known: Finding, seen: list[Candidate], probe: ProbeResult | None, hosts: Mapping[int, Host]
) -> list[Candidate]:
    """The steps say how long it lasts and what it costs, and the probe says where it is."""
    is_fresh = probe and probe.time >= int(known.since.timestamp())
    placed = (_placed(known, probe, hosts) if probe and is_fresh else None) or known
    if not seen:
        return seen
    latest = max(seen, key=lambda c: (not c.finding.until, c.finding.first_step or 0))
    if (latest.finding.cost_ms or 0) > _WORSE * (known.cost_ms or math.inf):
        return [replace(latest, is_another=True)]  # what was probed before does not explain it
    if not placed.extent:
        return seen
    news = {name: getattr(latest.finding, name) for name in ("cost_ms", "last_step", "until")}
    return [Candidate(placed.replace(**news), updates=latest.updates or placed != known)]


def _lasting(
    known: Sequence[Finding], probe: ProbeResult | None, hosts: Mapping[int, Host], now: datetime
) -> Iterator[Candidate]:
    for finding in (each for each in known if each.kind is FindingKind.NETWORK):
        placed = _placed(finding, probe, hosts) if probe else None
        if placed and placed.extent is Extent.FABRIC:
            placed = None  # all links are alike again, as they are on a healthy fabric
        if not finding.quiet_since:
            lasts = not probe or (probe.is_troubled and finding.extent is Extent.PATHS)
            yield from [Candidate(placed)] if placed else unchanged([finding] * lasts)
        elif placed and probe and probe.time > finding.quiet_since.timestamp():
            yield Candidate(placed.replace(since=now, quiet_since=None))


def _placed(finding: Finding, probe: ProbeResult, hosts: Mapping[int, Host]) -> Finding | None:
    """None if the probe does not explain it."""
    usual, ranks = f"{probe.usual_mbps:.0f} Mbit/s", tuple[int, ...]()
    if slow := paying_links(probe, finding):
        pods = [frozenset(hosts[rank].pod for rank in link.ranks) for link in slow]
        extent, ranks, links = Extent.LINK, slow[0].ranks, "this link"
        if len(set(pods)) > 1 and (shared := frozenset.intersection(*pods)):
            ends = {rank for link in slow for rank in link.ranks if hosts[rank].pod in shared}
            extent, ranks, links = Extent.NODE, tuple(sorted(ends)), "its links"
        evidence = f"the ranks measure {slow[0].mbps:.0f} Mbit/s on {links}, against {usual}"
    elif probe.is_troubled and probe.usual_ms < (finding.cost_ms or 0):
        extent = Extent.PATHS
        evidence = "between the same nodes, some connections are far slower than others"
    elif probe.usual_ms >= (finding.cost_ms or 0) / _MOST_PATHS and (
        probe.least_mbps >= _ALIKE * probe.usual_mbps
    ):
        extent, evidence = Extent.FABRIC, f"the ranks measure about {usual} on every link"
    else:
        return None
    if finding.port:  # the NIC's own counters know better
        return finding.replace(extent=extent)
    places = list(dict.fromkeys(hosts[rank] for rank in ranks))
    return finding.replace(
        extent=extent,
        ranks=ranks,
        pods=tuple(host.pod for host in places),
        nodes=tuple(host.node for host in places),
        likely=None,
        evidence=evidence,
    )
