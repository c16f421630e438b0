"""What is wrong with a Fabric as written, beyond what the API server can check."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from paceline.api.fabric import Driver, Fabric, FabricSpec
from paceline.wire.paths import Misconfiguration

_NAMED = 3


def written_problem(spec: FabricSpec, elders: Sequence[Fabric]) -> Misconfiguration | None:
    """Where two Fabrics claim one thing, the elder keeps it."""
    if mistake := next(_mistakes(spec), None):
        return Misconfiguration("Invalid", mistake)
    for elder in elders:
        if shared := sorted(_claims(spec) & _claims(elder.spec)):
            return Misconfiguration(
                "Overlap", f"Fabric {elder.metadata.name} already has {some_of(shared)}."
            )
    return None


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _NAMED
    return ", ".join(names[:_NAMED]) + (f" and {more} more" if more > 0 else "")


def _mistakes(spec: FabricSpec) -> Iterator[str]:
    paths, nodes = spec.paths, spec.nodes
    must_differ: dict[str, Iterable[object]] = {
        "paths have the name": (path.name for path in paths),
        "paths have the uplink": (path.uplink for path in paths),
        "paths have the switch": (path.frr and path.frr.address for path in paths),
        "nodes have the name": (node.name for node in nodes),
        "nodes have the group": (node.group for node in nodes),
        "addresses are": (address for node in nodes for address in node.addresses),
        "aggregators have the name": (each.name for each in spec.aggregators),
        "aggregators are": (each.pod or f"{each.address}:{each.port}" for each in spec.aggregators),
    }
    for what, values in must_differ.items():
        yield from (f"Two {what} {v}." for v, times in Counter(values).items() if v and times > 1)

    by_uplink = all(path.uplink for path in paths)
    for node in nodes if paths else ():
        if len(node.addresses) != len(paths) and not (by_uplink and len(node.addresses) == 1):
            yield (
                f"Node {node.name} needs an address for each of the {len(paths)} paths. "
                "One will do only if every path has an uplink."
            )
        if spec.driver is Driver.LINUX and not node.group:
            yield f"Node {node.name} has no group, which the linux driver needs."


def _claims(spec: FabricSpec) -> set[str]:
    claims = {f"node {node.name}" for node in spec.nodes}
    claims |= {f"{p.frr.route_map} on {p.frr.address}" for p in spec.paths if p.frr}
    return claims | ({spec.webhook.url} if spec.webhook else set())
