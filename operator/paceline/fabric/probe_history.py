"""Keeps the agents' last few reports on one Fabric, and says what has lasted in them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from statistics import median

from paceline.api.diagnosis import PathTrouble
from paceline.api.fabric import FabricSpec, Node
from paceline.api.paths import FabricStatus, Scope
from paceline.fabric.flows import Traffic
from paceline.fabric.readings import read_pairs
from paceline.fabric.survey import Place, Survey, survey
from paceline.wire.paths import PathReport

_PRESENT_FOR, _FRESH_FOR = timedelta(seconds=8), timedelta(seconds=2.5)
_REPORTS_KEPT, _REPORTS_FOR_TRAFFIC = 10, 6
# A fault on a whole path reaches the nodes' reports a moment apart, and first looks like a part.
_WHOLE_LASTS, _PART_LASTS = timedelta(seconds=1), timedelta(seconds=3)


@dataclass(frozen=True)
class Evidence:
    survey: Survey
    lasting: Collection[Place] = ()
    """The signs that have been seen for long enough to be called a fault."""
    traffic: Traffic | None = None
    """Only where the agents can see flows, and have for a while."""
    answered: Collection[tuple[str, str]] = ()
    """Each path and node that this operator has seen to work together."""

    def verified_by(self, status: FabricStatus, is_misnamed: bool) -> "Evidence":
        """A place that was never seen to work is unverified, and not dead."""
        known = {(fault.path, fault.nodes) for fault in status.faults}

        def has_worked(path: str, scope: Scope) -> bool:
            at_the_nodes = all((path, node) in self.answered for node in scope)
            is_verified = at_the_nodes and path in status.verified_paths and not is_misnamed
            return (path, scope) in known or is_verified

        signs = self.survey.signs
        silent = [p for p in signs if signs[p].trouble is PathTrouble.DEAD and not has_worked(*p)]
        rest = {place: sign for place, sign in signs.items() if place not in silent}
        unverified = [place for place in silent if place in self.lasting]
        return replace(self, survey=replace(self.survey, signs=rest, unverified=unverified))


class ProbeHistory:
    def __init__(self) -> None:
        self._history: dict[str, tuple[datetime, tuple[PathReport, ...]]] = {}
        self._first_seen: dict[Place, datetime] = {}
        self._answered: set[tuple[str, str]] = set()
        """Each path and node between which a probe has been answered."""
        self._entries: dict[str, tuple[Node, datetime | None]] = {}
        """Each node as the Fabric describes it, and when that last changed."""

    def add(self, node: str, report: PathReport, now: datetime) -> None:
        """It may be called while another thread looks."""
        _, earlier = self._history.get(node, (now, ()))
        self._history[node] = now, (*earlier, report)[-_REPORTS_KEPT:]

    def latest(self, now: datetime, within: timedelta = _PRESENT_FOR) -> dict[str, PathReport]:
        return {
            node: reports[-1]
            for node, (heard_at, reports) in self._history.copy().items()
            if now - heard_at < within
        }

    def survey(self, spec: FabricSpec, marks_count: bool, now: datetime) -> Evidence:
        latest = self.latest(now, _FRESH_FOR)
        # A peer whose agent is away answers no probe, which says nothing of the paths.
        readings = {
            pair: paths
            for pair, paths in read_pairs(latest, spec.path_names).items()
            if all(node in latest for node in pair)
        }
        found = survey(readings, spec.probes.least_delay_ms, marks_count)
        self._answered |= {
            (path, node)
            for pair, paths in readings.items()
            for path, reading in paths.items()
            for node in pair
            if reading.answered
        }
        self._forget_edited(spec, now)

        places = [*found.signs, *(_every_path(scope) for scope in found.ailing)]
        self._first_seen = {place: self._first_seen.get(place, now) for place in places}
        lasting = {
            (path, scope)
            for (path, scope), since in self._first_seen.items()
            if now - since >= (_WHOLE_LASTS if path and not scope else _PART_LASTS)
        }
        ailing = {s: sign for s, sign in found.ailing.items() if _every_path(s) in lasting}
        traffic = self._traffic(self.latest(now), found)
        return Evidence(replace(found, ailing=ailing), lasting, traffic, self._answered)

    def _forget_edited(self, spec: FabricSpec, now: datetime) -> None:
        """What worked with a node's old addresses says nothing of its new ones."""
        for node in spec.nodes:
            if self._entries.setdefault(node.name, (node, None))[0] != node:
                self._entries[node.name] = node, now
            if (edited_at := self._entries[node.name][1]) and now - edited_at < _PRESENT_FOR:
                self._answered -= {(path, node.name) for path in spec.path_names}

    def _traffic(self, latest: Mapping[str, PathReport], found: Survey) -> Traffic | None:
        """A crowded link delays its node's reports, and flows can only be fitted to both ends."""
        history = {node: self._history[node][1] for node in latest if latest[node].probes}
        if any(bucket.peer not in history for node in history for bucket in latest[node].buckets):
            return None
        if not found.paths or any(len(r) < _REPORTS_FOR_TRAFFIC for r in history.values()):
            return None
        traffic = Traffic.of(history, median(path.rate_mbps for path in found.paths.values()))
        return traffic if traffic.flows else None


def _every_path(scope: Scope) -> Place:
    return "", scope
