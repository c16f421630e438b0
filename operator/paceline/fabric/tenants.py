"""The jobs that run across a Fabric: whom their nodes probe, and what their policies allow."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from paceline.api.fabric import FabricSpec
from paceline.api.paths import PathIssue
from paceline.api.policy import Mode

MAX_PEERS = 4
"""For each node, whatever the size of the cluster."""


@dataclass(frozen=True)
class Tenant:
    name: str
    nodes: tuple[str, ...]
    """In the order of its ranks."""
    mode: Mode | None = Mode.AUTO
    movable: bool = True
    consents: Collection[object] | None = None
    """The identities of the findings whose Remediations its brakes have let go ahead. None stands
    for all, under `Auto`."""
    vetoes: Collection[object] = ()
    """Those that were rejected or reverted."""

    def once_cleared(self) -> "Tenant":
        """As it would be with all that it may propose approved, and no brake on."""
        mode = Mode.AUTO if self.mode is Mode.APPROVE else self.mode
        return replace(self, mode=mode, consents=None)

    def allows(self, issue: PathIssue, in_force: bool) -> bool:
        identity = issue.finding.identity
        if self.mode in (Mode.OFF, Mode.OBSERVE) or identity in self.vetoes:
            return False
        if self.mode is Mode.APPROVE:
            return identity in (self.consents or ())
        return in_force or bool(self.mode and (self.consents is None or identity in self.consents))


def probe_peers(spec: FabricSpec, tenants: Sequence[Tenant]) -> Mapping[str, tuple[str, ...]]:
    """Ring neighbours first, then a tree's. Probing is mutual, so answers are bounded too."""
    leaf = {node.name: node.leaf or node.name for node in spec.nodes}
    peers: defaultdict[str, set[str]] = defaultdict(set)
    longest = max((len(tenant.nodes) for tenant in tenants), default=0)
    for distance in (1 << power for power in range(longest.bit_length())):
        for nodes in (tenant.nodes for tenant in tenants if distance < len(tenant.nodes)):
            for a, b in zip(nodes, nodes[distance:] + nodes[:distance], strict=True):
                if leaf[a] != leaf[b] and max(len(peers[a]), len(peers[b])) < MAX_PEERS:
                    peers[a].add(b)
                    peers[b].add(a)
    return {node: tuple(sorted(others)) for node, others in peers.items()}


def partners(node: str, tenants: Sequence[Tenant]) -> tuple[str, ...]:
    shared = (tenant.nodes for tenant in tenants if tenant.movable and node in tenant.nodes)
    return tuple(sorted({other for nodes in shared for other in nodes} - {node}))
