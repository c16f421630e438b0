"""Places each sign of trouble: on a whole path, on one node's link to it, or on every path."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from paceline.api.paths import Scope, covers
from paceline.fabric.readings import Pair, Reading, Readings, pool, unmarked
from paceline.fabric.signs import Sign, compare, plain_sign, sign_of

_PAIRS_FOR_REFERENCE = 16

Place = tuple[str, Scope]
"""A path, and where on it."""


@dataclass(frozen=True)
class Survey:
    paths: Mapping[str, Reading] = field(default_factory=dict)
    """Each path, over all pairs."""
    signs: Mapping[Place, Sign] = field(default_factory=dict)
    ailing: Mapping[Scope, Sign] = field(default_factory=dict)
    """Where every path is bad: at a node, or everywhere. No other path is an answer to that."""
    judged: Collection[Pair] = ()
    """The pairs that the signs rest on, which leaves out those of ailing nodes."""
    unverified: Collection[Place] = ()
    """Where no probe is answered, or ever was. That may be a mistake in the Fabric."""

    def measures(self, scope: Scope) -> bool:
        return any(covers(scope, pair) for pair in self.judged)


def survey(readings: Readings, least_delay_ms: float, marks_count: bool = True) -> Survey:
    overall = pool(readings.values())
    readings = readings if marks_count else unmarked(readings)
    ailing = dict(_ailing_nodes(readings, least_delay_ms))
    sound = {
        pair: paths
        for pair, paths in readings.items()
        if not any((node,) in ailing for node in pair)
    }
    if everywhere := _of_all([plain_sign(path) for path in pool(sound.values()).values()]):
        return Survey(overall, ailing={(): everywhere})
    return Survey(overall, _place_signs(sound, least_delay_ms), ailing, sound.keys())


def _ailing_nodes(readings: Readings, least_delay_ms: float) -> Iterator[tuple[Scope, Sign]]:
    for node, own in _by_node(readings).items():
        elsewhere = (paths for pair, paths in readings.items() if node not in pair)
        usual = pool(islice(elsewhere, _PAIRS_FOR_REFERENCE)).values()
        signs = [sign_of(path, usual, least_delay_ms) for path in pool(own.values()).values()]
        if sign := _of_all(signs):
            yield (node,), sign


def _place_signs(readings: Readings, least_delay_ms: float) -> dict[Place, Sign]:
    """From the widest scope to the narrowest. A sign goes to the first that accounts for it."""
    by_node = sorted(_by_node(readings).items(), key=lambda item: -len(item[1]))
    scopes: dict[Scope, Readings] = {(): readings}
    scopes |= {(node,): own for node, own in by_node}
    scopes |= {pair: {pair: paths} for pair, paths in readings.items()}

    signs: dict[Place, Sign] = {}
    explained: defaultdict[str, set[Pair]] = defaultdict(set)
    for scope, within in scopes.items():
        for path in compare(pool(within.values()), least_delay_ms):
            fresh = {pair: paths for pair, paths in within.items() if pair not in explained[path]}
            sign = compare(pool(fresh.values()), least_delay_ms).get(path)
            if sign and not _due_to_one_node(path, scope, fresh, least_delay_ms):
                signs[path, scope] = sign
                explained[path] |= within.keys()
    return signs


def _due_to_one_node(path: str, scope: Scope, readings: Readings, least_delay_ms: float) -> bool:
    bad = {pair for pair, paths in readings.items() if path in compare(paths, least_delay_ms)}
    suspects = {node: own for node, own in _by_node(readings).items() if node not in scope}
    if not suspects:
        return False
    worst = max(suspects, key=lambda node: len(bad & suspects[node].keys()))
    rest = [paths for pair, paths in readings.items() if worst not in pair]
    return bool(rest) and path not in compare(pool(rest), least_delay_ms)


def _by_node(readings: Readings) -> Mapping[str, Readings]:
    by_node: defaultdict[str, dict[Pair, Mapping[str, Reading]]] = defaultdict(dict)
    for pair, paths in readings.items():
        for node in pair:
            by_node[node][pair] = paths
    return by_node


def _of_all(signs: Collection[Sign | None]) -> Sign | None:
    """The mildest, if every path has one. Any live path is still better than a dead one."""
    found = sorted((sign for sign in signs if sign), key=lambda sign: sign.speed)
    alike = found and all(signs) and bool(found[0].speed) == bool(found[-1].speed)
    return found[-1] if alike else None
