"""Follows a network fault by the ranks' probes of their own links.

A probe places a fault that the steps have shown, and finds one that has been there from the start.
While the collectives go another way, steps no longer show the fault. The probes then say how long
it lasts.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from paceline.api.diagnosis import Extent, Finding, FindingKind
from paceline.api.policy import StragglerPolicySpec
from paceline.detect import start_check
from paceline.detect.base import Candidate, Detection, Detector, Prior, unchanged
from paceline.detect.places import place
from paceline.telemetry.collectives import CollectivesStep
from paceline.telemetry.group_waits import GroupWaits
from paceline.telemetry.probes import ProbeResult
from paceline.telemetry.sources.steps import Window
from paceline.telemetry.store import Telemetry

_WORSE = 2

_Placer = Callable[[Finding], Finding | None]
"""Gives a finding at the place that the last probe shows, or None if that shows none."""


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
        if not (window and route):  # silence proves nothing
            is_probed = any(finding.extent for finding in known)
            return _with_network(seen, unchanged(known)) if seen and is_probed else seen

        waits = GroupWaits(telemetry.heartbeats)
        if _may_be_slow_from_the_start(known, seen, route) and (
            found := start_check.find_slow_start(
                window, waits, next(iter(known), None), policy, now
            )
        ):
            seen = _with_network(seen or Detection(prior.baseline), [Candidate(found)])
            baseline = start_check.baseline_without(found, seen.baseline, window)
            return replace(
                seen, baseline=baseline, pace=start_check.early_pace(window, baseline, policy)
            )
        if not seen:
            return None

        def placed(finding: Finding) -> Finding | None:
            return place(finding, route.probe, waits, window.hosts) if route.probe else None

        network = _network_candidates(seen)
        if route.is_rerouted:
            network = list(_lasting([*known, *prior.quiet], route.probe, placed, now))
        elif len(known) == 1:
            network = _followed(known[0], network, route.probe, placed)
        elif route.was_aided and seen.baseline and seen.baseline.estimated:
            # Only a measured baseline tells the job's own pace from a fault, after a quicker route.
            network = [replace(candidate, opens=False) for candidate in network]
        return _after_a_slow_start(_with_network(seen, network), prior, window, policy)


def _network_candidates(seen: Detection) -> list[Candidate]:
    return [each for each in seen.candidates if each.finding.kind is FindingKind.NETWORK]


def _with_network(seen: Detection, network: Sequence[Candidate]) -> Detection:
    others = [each for each in seen.candidates if each.finding.kind is not FindingKind.NETWORK]
    return replace(seen, candidates=[*others, *network])


def _may_be_slow_from_the_start(
    known: Sequence[Finding], seen: Detection | None, route: CollectivesStep
) -> bool:
    """A fault that began later has quicker steps before it, and those tell its cost better."""
    lasting = [c.finding for c in _network_candidates(seen) if not c.finding.until] if seen else []
    is_any_later = not all(map(start_check.is_from_the_start, [*known, *lasting]))
    return len(known) <= 1 and not (is_any_later or route.is_rerouted)


def _after_a_slow_start(
    seen: Detection, prior: Prior, window: Window, policy: StragglerPolicySpec
) -> Detection:
    """Learns the baseline again, and gives a pace where the other detector has none yet."""
    if not seen.baseline:
        return seen
    open_kinds = {finding.kind for finding in prior.findings}
    lasting = [
        candidate.finding
        for candidate in seen.candidates
        if (candidate.opens or candidate.finding.kind in open_kinds) and not candidate.finding.until
    ]
    baseline = start_check.relearned(seen.baseline, window, lasting)
    is_too_early = not seen.pace and any(map(start_check.is_from_the_start, lasting))
    if baseline == seen.baseline and not is_too_early:
        return seen
    return replace(seen, baseline=baseline, pace=start_check.early_pace(window, baseline, policy))


def _followed(
    known: Finding, seen: list[Candidate], probe: ProbeResult | None, place: _Placer
) -> list[Candidate]:
    """The steps say how long it lasts and what it costs, and the probe says where it is."""
    if not seen:
        return seen
    latest = max(seen, key=lambda c: (not c.finding.until, c.finding.first_step or 0))
    if start_check.is_from_the_start(latest.finding) and start_check.is_disproved(known, probe):
        return []  # its steps look slow only beside a baseline that it has lowered itself
    if (latest.finding.cost_ms or 0) > _WORSE * (known.cost_ms or math.inf):
        return [replace(latest, is_another=True)]  # what was probed before does not explain it
    is_fresh = probe and probe.time >= int(known.since.timestamp())
    placed = (place(known) if is_fresh else None) or known
    if not placed.extent:
        return seen
    news = {name: getattr(latest.finding, name) for name in ("cost_ms", "last_step", "until")}
    return [Candidate(placed.replace(**news), updates=latest.updates or placed != known)]


def _lasting(
    known: Sequence[Finding], probe: ProbeResult | None, place: _Placer, now: datetime
) -> Iterator[Candidate]:
    for finding in (each for each in known if each.kind is FindingKind.NETWORK):
        placed = place(finding)
        if placed and placed.extent is Extent.FABRIC:
            placed = None  # all links are alike again, as they are on a healthy fabric
        if finding.quiet_since:
            if placed and probe and probe.time > finding.quiet_since.timestamp():
                yield Candidate(placed.replace(since=now, quiet_since=None))
        elif placed:
            yield Candidate(placed)
        elif not probe or (probe.is_troubled and finding.extent is Extent.PATHS):
            yield from unchanged([finding])
