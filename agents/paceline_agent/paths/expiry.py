"""What an agent keeps of a plan that has expired: the cuts whose paths are still bad."""

from collections.abc import Sequence

from paceline.api.orders import AgentConfig
from paceline.api.paths import Cut, PathPlan, covers
from paceline.fabric.readings import pool, read_pairs, unmarked
from paceline.fabric.signs import compare, plain_sign
from paceline.fabric.strategies import STRATEGIES
from paceline.wire.paths import PathReport, ProbeResult


class Expiry:
    def __init__(self) -> None:
        self._healthy_since: dict[Cut, float] = {}

    def remainder(self, config: AgentConfig, probes: Sequence[ProbeResult], now: float) -> PathPlan:
        self._healthy_since = {
            cut: self._healthy_since.get(cut, now)
            for cut in config.plan.cuts
            if _healthy(cut, config, probes)
        }
        hold_s = config.spec.limits.hold_seconds
        kept = (c for c in config.plan.cuts if now - self._healthy_since.get(c, now) < hold_s)
        return config.plan.replace(cuts=tuple(kept), pins=())


def _healthy(cut: Cut, config: AgentConfig, probes: Sequence[ProbeResult]) -> bool:
    """By this node's own probes. With none, it is not known to be."""
    spec, own = config.spec, PathReport(revision=config.revision, probes=tuple(probes))
    readings = read_pairs({config.node: own}, spec.path_names)
    if not STRATEGIES[spec.strategy].minds_marks:
        readings = unmarked(readings)
    answering = [
        paths
        for pair, paths in readings.items()
        if covers(cut.nodes, pair) and not all(path.dead for path in paths.values())
    ]
    return bool(answering) and not any(
        cut.path in compare(paths, spec.probes.least_delay_ms) or plain_sign(paths[cut.path])
        for paths in (*answering, pool(answering))
    )
