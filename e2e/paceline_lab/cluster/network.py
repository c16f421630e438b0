"""Builds the management network and the fabric.

Each node has one link to the control plane's bridge, and either one to each spine or one to a leaf.
Pods on other nodes are reached through all spines, by a hash of the connection. No link leads out
of the lab.
"""

from paceline_lab.cluster.leaves import wire_leaves
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import (
    CONTROL_IP,
    CONTROL_PLANE,
    FABRIC_NETWORK,
    LEAVES,
    MTU,
    NODES,
    SPINES,
    Node,
    Spine,
)

# Set before any link exists, so that every link inherits them.
_ROUTER = {"ip_forward": 1, "conf/all/rp_filter": 0, "conf/default/rp_filter": 0}
# Addresses, protocol and ports. The kernel's own layer 4 policy reuses the sender's hash on veth.
_MULTIPATH = {"fib_multipath_hash_fields": 0x37, "fib_multipath_hash_policy": 3}


def build_network(site: Site, *, leaves: bool = False) -> None:
    site.add_host(CONTROL_PLANE, _ROUTER)
    site.ip(
        CONTROL_PLANE,
        "link add management up type bridge",
        f"address add {CONTROL_IP}/24 dev management",
    )
    for spine in SPINES:
        site.add_host(spine.name, _ROUTER)
    for node in NODES:
        site.add_host(node.name, _ROUTER | _MULTIPATH)
        _join_management(site, node)
    if leaves:
        for leaf in LEAVES:
            site.add_host(leaf.name, _ROUTER | _MULTIPATH)
        wire_leaves(site)
        return
    for node in NODES:
        site.ip(node.name, f"address add {node.fabric_ip}/32 dev lo")
        for spine in SPINES:
            _join_spine(site, node, spine)
        raise_uplinks(site, node)


def _join_management(site: Site, node: Node) -> None:
    site.ip(
        CONTROL_PLANE,
        f"link add {node.name} type veth peer name management netns {site.unique(node.name)}",
        f"link set {node.name} master management up",
        f"route add {node.pod_subnet} via {node.management_ip}",
    )
    site.ip(
        node.name,
        f"address add {node.management_ip}/24 dev management",
        "link set management up",
        f"route add default via {CONTROL_IP}",
    )


def _join_spine(site: Site, node: Node, spine: Spine) -> None:
    """A link is named after the host at its other end."""
    peer = f"name {spine.name} mtu {MTU} netns {site.unique(node.name)}"
    site.ip(
        spine.name,
        f"link add {node.name} mtu {MTU} up type veth peer {peer}",
        f"address add {spine.own_ip(node)}/24 dev {node.name}",
        f"route add {node.pod_subnet} via {spine.node_ip(node)}",
        f"route add {node.fabric_ip} via {spine.node_ip(node)}",
    )
    site.ip(node.name, f"address add {spine.node_ip(node)}/24 dev {spine.name}")


def raise_uplinks(site: Site, node: Node) -> None:
    """Also after a fault: a link that goes down takes its routes and its next hop with it."""
    for spine in SPINES:
        site.ip(
            node.name,
            f"link set {spine.name} up",
            f"route replace {spine.network} via {spine.own_ip(node)}",
            # A probe that names its uplink needs a route by that uplink.
            f"route replace {FABRIC_NETWORK} via {spine.own_ip(node)} metric {spine.number}",
            f"nexthop replace id {spine.number} via {spine.own_ip(node)} dev {spine.name}",
        )
    _route_to_other_pods(site, node)


def _route_to_other_pods(site: Site, node: Node) -> None:
    members = "/".join(str(spine.number) for spine in SPINES)
    for other in NODES:
        if other != node:
            # With an idle timer, busy connections would stay put when the weights change.
            group = f"group {members} type resilient buckets 128 idle_timer 0"
            site.ip(
                node.name,
                f"nexthop replace id {other.path_group} {group}",
                f"route replace {other.pod_subnet} nhid {other.path_group}",
            )
