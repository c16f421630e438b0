"""Faults on the wire and in a stage. Paceline has no way to read any of these settings."""

import fcntl
import json
from collections.abc import Callable, Iterable
from itertools import permutations

from paceline.api.base import JOB_UID_LABEL
from paceline_lab.cluster import delay_line
from paceline_lab.cluster.network import raise_uplinks
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import MTU, NODES, SPINES, Node, Spine
from paceline_lab.delays import DelayTable, Pair, both_ways
from paceline_lab.host import LabError, python_module, run
from paceline_lab.kubectl import Kubectl

_DETOUR_TABLE = 100


def start_delay_lines(site: Site) -> None:
    for spine in SPINES:
        site.ip(
            spine.name,
            f"tuntap add {delay_line.DEVICE} mode tun",
            f"link set {delay_line.DEVICE} mtu {MTU} txqueuelen 10000 up",
            f"route add default dev {delay_line.DEVICE} table {_DETOUR_TABLE}",
        )
        program = python_module(delay_line.__name__)
        site.start(spine.name, spine.name, *program, site.folder / f"{spine.name}.json")


def delay(site: Site, a: str, b: str, ms: float, spines: Iterable[Spine] = SPINES) -> None:
    """Add latency, in each direction, to what two nodes exchange through these spines."""
    if a == b:
        raise LabError("a delay needs two different nodes")
    added = both_ways(node_named(a).number, node_named(b).number, ms)
    for spine in spines:
        _change_delays(site, spine, lambda delays: delays | added)


def delay_spine(site: Site, spine: Spine, ms: float) -> None:
    everyone = dict.fromkeys(permutations((node.number for node in NODES), 2), ms)
    _change_delays(site, spine, lambda _: everyone)


def clear_delays(site: Site) -> None:
    for spine in SPINES:
        _change_delays(site, spine, lambda _: {})


def throttle(site: Site, node: Node, megabits: float, spines: Iterable[Spine] = SPINES) -> None:
    """Limit what a node sends into the fabric, on each of its links to these spines."""
    uplinks = [node.leaf.name] if site.has_leaves else [spine.name for spine in spines]
    _limit(site, node.name, uplinks, megabits)


def throttle_uplink(site: Site, node: Node, spine: Spine, megabits: float) -> None:
    """Limit one node's link to one spine, both ways."""
    _check_has_uplinks(site)
    _limit(site, node.name, [spine.name], megabits)
    _limit(site, spine.name, [node.name], megabits)


def throttle_pair(site: Site, a: Node, b: Node, megabits: float) -> None:
    """Limit what two nodes' pods send each other, on each link."""
    if a == b:
        raise LabError("a pair needs two different nodes")
    for node, peer in (a, b), (b, a):
        _unlimit(site, node.name)
        links = [node.leaf.name] if site.has_leaves else [spine.name for spine in SPINES]
        script = "".join(
            f"qdisc add dev {link} root handle 1: htb\n"
            f"class add dev {link} classid 1:1 htb rate {megabits}mbit burst 32kb quantum {MTU}\n"
            f"filter add dev {link} protocol ip u32 match ip dst {peer.pod_subnet} flowid 1:1\n"
            for link in links
        )
        run(*site.inside(node.name), "tc", "-batch", "-", stdin=script)


def throttle_spine(site: Site, spine: Spine, megabits: float) -> None:
    """Limit what a spine sends, on each of its ports."""
    _limit(site, spine.name, {site.spine_port(node) for node in NODES}, megabits)


def throttle_links(site: Site, megabits: float) -> None:
    """Limit every link of the fabric, both ways."""
    for node in NODES:
        throttle(site, node, megabits)
    for spine in SPINES:
        throttle_spine(site, spine, megabits)


def clear_throttles(site: Site) -> None:
    clear_node_throttles(site)
    for spine in SPINES:
        _unlimit(site, spine.name)


def clear_node_throttles(site: Site) -> None:
    """End the limits on what nodes send, and leave those of the spines' ports."""
    for node in NODES:
        _unlimit(site, node.name)


def spoil(site: Site, spine: Spine, *, loss: float = 0, marks: float = 0) -> None:
    """Drop this percentage of what a spine forwards, and mark that of what can be marked."""

    def at_random(percent: float) -> str:
        return f"numgen random mod 1000 <= {round(10 * percent) - 1}"

    script = [
        "add table ip faults",
        "add chain ip faults forward { type filter hook forward priority 0; }",
        "flush chain ip faults forward",
    ]
    if loss >= 0.1:
        script.append(f"add rule ip faults forward {at_random(loss)} drop")
    if marks >= 0.1:
        script.append(f"add rule ip faults forward ip ecn ect0 {at_random(marks)} ip ecn set ce")
    run(*site.inside(spine.name), site.tools.programs / "nft", "-f", "-", stdin="\n".join(script))


def cut(site: Site, node: Node, spine: Spine) -> None:
    _check_has_uplinks(site)
    site.ip(node.name, f"link set {spine.name} down")


def clear_cuts(site: Site) -> None:
    for node in () if site.has_leaves else NODES:
        links = json.loads(run(*site.inside(node.name), "ip", "-json", "link", "show", "up"))
        if {spine.name for spine in SPINES} - {link.get("ifname") for link in links}:
            raise_uplinks(site, node)


def slow_stage(kubectl: Kubectl, node: str | None, factor: float) -> list[str]:
    """Stretch the paced operations of an example job, on one node or all. Returns the pods."""
    selector = "status.phase=Running" + (f",spec.nodeName={node}" if node else "")
    pods = kubectl.items(
        "pods", "--all-namespaces", f"--selector={JOB_UID_LABEL}", f"--field-selector={selector}"
    )
    paced = [
        pod["metadata"]
        for pod in pods
        if "deletionTimestamp" not in pod["metadata"]
        and any(variable["name"] == "TMPDIR" for variable in pod["spec"]["containers"][0]["env"])
    ]
    for pod in paced:
        script = f'echo {factor} > "$TMPDIR/slowdown"'
        kubectl.within(pod["namespace"])("exec", pod["name"], "--", "sh", "-c", script)
    return [pod["name"] for pod in paced]


def node_named(name: str) -> Node:
    for node in NODES:
        if name in (node.name, str(node.number)):
            return node
    raise LabError(f"there is no node {name}; the nodes are {', '.join(n.name for n in NODES)}")


def _check_has_uplinks(site: Site) -> None:
    if site.has_leaves:
        raise LabError("behind leaves, a node has no link to a spine. Try `fault spine N`.")


def _limit(site: Site, host: str, links: Iterable[str], megabits: float) -> None:
    bucket = f"tbf rate {megabits}mbit burst 32kb latency 200ms"
    script = "".join(f"qdisc replace dev {link} root {bucket}\n" for link in links)
    run(*site.inside(host), "tc", "-batch", "-", stdin=script)


def _unlimit(site: Site, host: str) -> None:
    queues = json.loads(run(*site.inside(host), "tc", "-json", "qdisc", "show"))
    for link in (queue["dev"] for queue in queues if queue["kind"] in ("tbf", "htb")):
        run(*site.inside(host), "tc", "qdisc", "delete", "dev", link, "root")


def _change_delays(
    site: Site, spine: Spine, change: Callable[[dict[Pair, float]], dict[Pair, float]]
) -> None:
    """Only delayed pairs take the detour, so that healthy traffic stays in the kernel."""
    table = DelayTable(site.folder / f"{spine.name}.json")
    with (site.folder / "faults.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        old = table.read()
        new = {pair: ms for pair, ms in change(old).items() if ms}
        table.write(new)
        had, needs = _detours(site, spine, old), _detours(site, spine, new)
        changes = [("add", needs - had), ("delete", had - needs)]
        site.ip(spine.name, *(f"rule {verb} {rule}" for verb, rules in changes for rule in rules))


def _detours(site: Site, spine: Spine, pairs: Iterable[Pair]) -> set[str]:
    return {
        f"iif {site.spine_port(Node(source))} to {address} lookup {_DETOUR_TABLE}"
        for source, to in pairs
        for address in (Node(to).pod_subnet, Node(to).fabric_ip, spine.node_ip(Node(to)))
    }
