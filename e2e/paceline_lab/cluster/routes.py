"""The multi-homed nodes' routes and the spines' traffic, read from the kernel."""

import json
from collections.abc import Sequence

from paceline.api.base import Manifest
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import NODES, SPINES, Node, Spine
from paceline_lab.host import run


def next_hops(site: Site) -> dict[Node, list[Manifest]]:
    return {node: _ip(site, node.name, "nexthop", "list") for node in NODES}


def shares(site: Site, spine: Spine) -> list[float]:
    """In each group of each node, the spine's weight over the largest."""
    groups = (hop["group"] for hops in next_hops(site).values() for hop in hops if "group" in hop)
    weights = ({member["id"]: member.get("weight", 1) for member in group} for group in groups)
    return [each.get(spine.number, 0) / max(each.values()) for each in weights]


def forwarded_bytes(site: Site) -> dict[Spine, int]:
    links = {
        spine: _ip(site, spine.name, "-stats", "link", "show", "type", "veth") for spine in SPINES
    }
    return {s: sum(link["stats64"]["tx"]["bytes"] for link in links[s]) for s in SPINES}


def busiest_spine(site: Site, bytes_before: dict[Spine, int]) -> Spine:
    now = forwarded_bytes(site)
    return max(SPINES, key=lambda spine: now[spine] - bytes_before[spine])


def uplink_bytes(site: Site, node: Node) -> dict[Spine, int]:
    """What a node has sent to each spine."""
    links = _ip(site, node.name, "-stats", "link", "show", "type", "veth")
    sent = {link["ifname"]: link["stats64"]["tx"]["bytes"] for link in links}
    return {spine: sent[spine.name] for spine in SPINES}


def busiest_uplink(site: Site, node: Node, bytes_before: dict[Spine, int]) -> Spine:
    now = uplink_bytes(site, node)
    return max(SPINES, key=lambda spine: now[spine] - bytes_before[spine])


def lay_out(site: Site, node: Node, peer: Node, spines: Sequence[Spine]) -> None:
    """Divide the hashes of one node's flows to another evenly. One order gives one placement."""
    members = [str(spine.number) for spine in spines]
    group = f"nexthop replace id {peer.path_group} group {{}} type resilient idle_timer 0"
    site.ip(node.name, group.format(members[0]), group.format("/".join(members)))


def _ip(site: Site, host: str, *command: str) -> list[Manifest]:
    return list(json.loads(run(*site.inside(host), "ip", "-json", *command)))
