"""What is wrong with a Fabric as written, beyond what the API server can check."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from ipaddress import IPv4Address

from paceline.api.fabric import Driver, Fabric, FabricSpec
from paceline.api.spelling import nearest
from paceline.wire.paths import Misconfiguration

_NAMED = 3


def written_problem(spec: FabricSpec, elders: Sequence[Fabric]) -> Misconfiguration | None:
    """Where two Fabrics claim one thing, the elder keeps it."""
    if mistake := next(mistakes(spec), None):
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


def unknown_nodes(spec: FabricSpec, known: Collection[str]) -> Iterator[str]:
    others = set(known) - spec.by_name.keys()
    for index, node in enumerate(spec.nodes):
        if node.name not in known:
            mistake = f"the cluster has no node {node.name}.{nearest(node.name, others)}"
            yield f"spec.nodes[{index}].name: {mistake}"


def unknown_uplinks(spec: FabricSpec, interfaces: Collection[str]) -> Iterator[str]:
    others = set(interfaces) - {path.uplink for path in spec.paths}
    for index, path in enumerate(spec.paths):
        if path.uplink and path.uplink not in interfaces:
            mistake = f"there is no interface {path.uplink}.{nearest(path.uplink, others)}"
            yield f"spec.paths[{index}].uplink: {mistake}"


def rule_mistakes(spec: FabricSpec) -> Iterator[str]:
    """Those that the API server refuses by the CRD's own rules, for where there is none."""
    driver, paths = spec.driver, spec.paths
    if len(paths) < 2 if driver else paths:
        yield "spec.paths: a driver needs two paths or more, and paths need a driver"
    if not (driver or spec.aggregators or spec.collnet):
        yield "spec: needs a driver and paths, or aggregators, or collnet"
    if (driver is Driver.WEBHOOK) != bool(spec.webhook):
        yield "spec.webhook: must be given for the webhook driver, and for no other"
    if driver and spec.limits.min_paths > len(paths):
        yield "spec.limits.minPaths: cannot exceed the number of paths"
    for index, path in enumerate(paths):
        if (driver is Driver.LINUX and not path.uplink) or (driver is Driver.FRR and not path.frr):
            needed = "uplink" if driver is Driver.LINUX else "frr"
            yield f"spec.paths[{index}].{needed}: missing. The {driver} driver needs it"
    for index, each in enumerate(spec.aggregators):
        if bool(each.address) == bool(each.pod):
            yield f"spec.aggregators[{index}]: needs either an address or a pod"
    places = [(f"nodes[{n}].addresses", node.addresses) for n, node in enumerate(spec.nodes)]
    places += [
        (f"aggregators[{n}].address", (a.address,))
        for n, a in enumerate(spec.aggregators)
        if a.address
    ]
    for place, addresses in places:
        for address in addresses:
            try:
                IPv4Address(address)
            except ValueError:
                yield f"spec.{place}: {address} is no IPv4 address"


def mistakes(spec: FabricSpec) -> Iterator[str]:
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
