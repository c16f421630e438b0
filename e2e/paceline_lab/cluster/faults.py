"""Faults on the wire and in a stage. Paceline has no way to read any of these settings."""

import fcntl
import json
from collections.abc import Callable, Iterable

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


def clear_delays(site: Site) -> None:
    for spine in SPINES:
        _change_delays(site, spine, lambda _: {})


def throttle(site: Site, node: Node, megabits: float) -> None:
    """Limit what a node sends into the fabric, on each of its links."""
    for spine in SPINES:
        bucket = "rate", f"{megabits}mbit", "burst", "32kb", "latency", "200ms"
        run(
            *site.inside(node.name),
            "tc",
            "qdisc",
            "replace",
            "dev",
            spine.name,
            "root",
            "tbf",
            *bucket,
        )


def clear_throttles(site: Site) -> None:
    for node in NODES:
        queues = json.loads(run(*site.inside(node.name), "tc", "-json", "qdisc", "show"))
        for link in (queue["dev"] for queue in queues if queue["kind"] == "tbf"):
            run(*site.inside(node.name), "tc", "qdisc", "delete", "dev", link, "root")


def cut(site: Site, node: Node, spine: Spine) -> None:
    site.ip(node.name, f"link set {spine.name} down")


def clear_cuts(site: Site) -> None:
    for node in NODES:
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
        rules = [
            f"rule {verb} iif {Node(source).name} to {address} lookup {_DETOUR_TABLE}"
            for verb, pairs in [("add", new.keys() - old), ("delete", old.keys() - new)]
            for source, to in pairs
            for address in (Node(to).pod_subnet, spine.node_ip(Node(to)))
        ]
        site.ip(spine.name, *rules)
