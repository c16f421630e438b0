"""The other fabric: single-homed nodes behind two leaves, with FRR's BGP on leaves and spines.

BGP carries the nodes and their pods. The addresses that lead over one spine each are static.
"""

import json
from collections.abc import Iterable

from paceline_lab.cluster import switch_door
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import (
    CONTROL_PLANE,
    FABRIC_NETWORK,
    LEAVES,
    MTU,
    NODES,
    POD_NETWORK,
    SPINES,
    Leaf,
    Node,
    Spine,
)
from paceline_lab.host import python_module, run

_SPINES_AS = 65_000
# FRR is unpacked, not installed. It looks for its group, and writes to /run and /var/tmp.
_AS_IF_INSTALLED = (
    'mount --bind "$0" /etc/group && mount -t tmpfs none /run && '
    'mount -t tmpfs none /var/tmp && exec "$@"'
)


def wire_leaves(site: Site) -> None:
    for leaf in LEAVES:
        for spine in SPINES:
            _join_spine(site, leaf, spine)
    for node in NODES:
        _join_leaf(site, node)

    (site.folder / "group").write_text("root:x:0:\nfrrvty:x:0:root\n")
    for leaf in LEAVES:
        _start_frr(site, leaf.name, _leaf_config(leaf))
    for spine in SPINES:
        _start_frr(site, spine.name, _spine_config(spine))
    switch_door.write_keys(site.folder, site.switch_access)
    door = *python_module(switch_door.__name__), site.folder, site.tools.programs / "vtysh"
    site.start("switch-doors", CONTROL_PLANE, *door)

    def settled() -> bool:
        return all(
            len(spine_weights(site, leaf, node)) == len(SPINES)
            for leaf in LEAVES
            for node in NODES
            if node.leaf != leaf
        )

    site.wait_until("BGP has found every path", settled)


def spine_weights(site: Site, leaf: Leaf, towards: Node) -> dict[str, int]:
    """As BGP has put them into the leaf's kernel."""
    routes = json.loads(
        run(*site.inside(leaf.name), "ip", "-json", "route", "show", towards.pod_subnet)
    )
    hops = (hop for route in routes for hop in route.get("nexthops", [route]))
    return {hop["dev"]: hop.get("weight", 1) for hop in hops}


def _join_spine(site: Site, leaf: Leaf, spine: Spine) -> None:
    spine_ip, leaf_ip = leaf.link(spine)
    peer = f"name {spine.name} mtu {MTU} netns {site.unique(leaf.name)}"
    site.ip(
        spine.name,
        f"link add {leaf.name} mtu {MTU} up type veth peer {peer}",
        f"address add {spine_ip}/24 dev {leaf.name}",
        *(f"route add {spine.node_ip(node)} via {leaf_ip}" for node in NODES if node.leaf == leaf),
    )
    site.ip(
        leaf.name,
        f"address add {leaf_ip}/24 dev {spine.name}",
        f"link set {spine.name} up",
        f"route add {spine.network} via {spine_ip}",
    )


def _join_leaf(site: Site, node: Node) -> None:
    leaf, gateway = node.leaf, node.fabric_ip.removesuffix(".2") + ".1"
    peer = f"name {leaf.name} mtu {MTU} netns {site.unique(node.name)}"
    own = [spine.node_ip(node) for spine in SPINES]
    remote = POD_NETWORK, FABRIC_NETWORK, *(spine.network for spine in SPINES)
    site.ip(
        leaf.name,
        f"link add {node.name} mtu {MTU} up type veth peer {peer}",
        f"address add {gateway}/24 dev {node.name}",
        *(f"route add {to} via {node.fabric_ip}" for to in (node.pod_subnet, *own)),
    )
    site.ip(
        node.name,
        f"address add {node.fabric_ip}/24 dev {leaf.name}",
        f"link set {leaf.name} up",
        *(f"address add {address}/32 dev lo" for address in own),
        *(f"route add {to} via {gateway}" for to in remote),
    )


def _leaf_config(leaf: Leaf) -> list[str]:
    return [
        *_router(_SPINES_AS + leaf.number, [leaf.link(spine)[0] for spine in SPINES]),
        " address-family ipv4 unicast",
        *(f"  network {node.pod_subnet}" for node in NODES if node.leaf == leaf),
        *(f"  network {node.fabric_ip}/32" for node in NODES if node.leaf == leaf),
    ]


def _spine_config(spine: Spine) -> list[str]:
    return [
        "bgp route-map delay-timer 1",
        "route-map PACELINE permit 10",
        " description paceline",
        "exit",
        *_router(_SPINES_AS, [leaf.link(spine)[1] for leaf in LEAVES]),
        " address-family ipv4 unicast",
        "  neighbor fabric route-map PACELINE out",
    ]


def _router(system: int, neighbours: Iterable[str]) -> list[str]:
    return [
        f"router bgp {system}",
        " no bgp ebgp-requires-policy",
        " no bgp network import-check",
        " neighbor fabric peer-group",
        " neighbor fabric remote-as external",
        " neighbor fabric timers connect 1",
        *(f" neighbor {address} peer-group fabric" for address in neighbours),
    ]


def _start_frr(site: Site, host: str, bgp: Iterable[str]) -> None:
    folder = site.folder / host
    folder.mkdir()
    (folder / "zebra.conf").touch()
    (folder / "bgpd.conf").write_text("\n".join(bgp) + "\n")
    (folder / "vtysh.conf").write_text("username root nopassword\n")
    for daemon in "zebra", "bgpd":
        site.start(
            f"{host}-{daemon}",
            host,
            *("unshare", "--mount", "sh", "-c", _AS_IF_INSTALLED, site.folder / "group"),
            site.tools.programs / daemon,
            *("--user=root", "--group=root", "--vty_port=0", "--log=stdout"),
            f"--config_file={folder}/{daemon}.conf",
            f"--pid_file={folder}/{daemon}.pid",
            f"--vty_socket={folder}",
            f"--socket={folder}/zserv.api",
        )
        site.wait_until(f"{daemon} runs on {host}", (folder / f"{daemon}.vty").exists)
