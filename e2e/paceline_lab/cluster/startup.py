"""Checks that this machine can hold a lab, and brings one up."""

import os
from pathlib import Path

from paceline_lab.cluster import cgroups, faults, images
from paceline_lab.cluster.control_plane import start_control_plane
from paceline_lab.cluster.credentials import Credentials
from paceline_lab.cluster.network import build_network
from paceline_lab.cluster.node import NodeKit, start_node
from paceline_lab.cluster.node_init import PRIVATE_FOLDERS
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import NODES
from paceline_lab.host import LabError, require_modules, require_programs, run, succeeds
from paceline_lab.paths import cache_folder

_PACKAGE_OF = {
    "ip": "iproute2",
    "tc": "iproute2",
    "nsenter": "util-linux",
    "unshare": "util-linux",
    "mount": "mount",
    "ldd": "libc-bin",
}


def lack_of_privilege() -> str | None:
    """Why this process may not build a cluster, if so."""
    if os.geteuid():
        return "a cluster needs root, to make namespaces and cgroups"
    require_programs({"unshare": _PACKAGE_OF["unshare"]})
    if not succeeds(lambda: run("unshare", "--net", "--mount", "true")):
        return "a cluster needs namespaces, and root may not make them here, as in a container"
    return None


def prepare_host(folder: Path) -> None:
    """Call it before anything else is started: on cgroup v2 it may restart the program."""
    if reason := lack_of_privilege():
        raise LabError(f"{reason}. `paceline-lab demo --local` needs no privilege.")
    require_modules("torch", "trustme", "rattler")
    require_programs(_PACKAGE_OF)
    if not Path("/dev/net/tun").exists():
        raise LabError("the lab delays packets through /dev/net/tun. Load it: modprobe tun")
    shared = images.host_folders()
    images.check_readable(shared)
    for path in folder, cache_folder(), *shared:
        if hiding := set(PRIVATE_FOLDERS) & set(path.resolve().parents):
            raise LabError(f"{path} must lie outside {hiding.pop()}, since each node has its own")
    cgroups.ensure_own_cgroup()


def start_cluster(site: Site, *, leaves: bool = False) -> None:
    """Returns when pods can run. The site's ledger must be new."""
    build_network(site, leaves=leaves)
    faults.start_delay_lines(site)
    credentials = Credentials(site.folder / "credentials")
    kubeconfigs = {
        n: credentials.kubeconfig(f"system:node:{n.name}", "system:nodes") for n in NODES
    }
    kit = NodeKit(
        ca=credentials.ca,
        proxy_kubeconfig=credentials.kubeconfig("system:kube-proxy"),
        images=images.write_images(site.folder),
        runtime_spec=images.write_runtime_spec(site.folder, site.tools),
    )
    start_control_plane(site, credentials)
    for node in NODES:
        start_node(site, node, kubeconfigs[node], kit)
    site.wait_until("every node is ready", lambda: _schedulable_nodes(site) == len(NODES))
    site.wait_until("the controllers run", lambda: site.kubectl.items("serviceaccounts"))


def _schedulable_nodes(site: Site) -> int:
    """A node is born with a taint, which is lifted when it is ready."""
    return sum(not node["spec"].get("taints") for node in site.kubectl.items("nodes"))
