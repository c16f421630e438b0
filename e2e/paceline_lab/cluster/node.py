"""Configures and starts one node: containerd, the kubelet and kube-proxy."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from paceline.api.base import Manifest
from paceline_lab.cluster import cgroups, node_init
from paceline_lab.cluster.images import PAUSE_IMAGE
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import CONTROL_IP, MTU, NODES, POD_NETWORK, Node
from paceline_lab.host import python_module, run

PLAIN_RUNTIME = "plain"

_CONTAINERD = """\
version = 2
disabled_plugins = [
  "io.containerd.internal.v1.opt",  # it would write to the host's /opt
  "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.devmapper",
  "io.containerd.snapshotter.v1.zfs",
]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause_image}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "{cni_plugins}", conf_dir = "{cni_config}" }}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{runtime_spec}"

# For a real image, which must see nothing of the host.
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{plain_runtime}]
runtime_type = "io.containerd.runc.v2"
"""


@dataclass(frozen=True, kw_only=True)
class NodeKit:
    """What all nodes share."""

    ca: Path
    proxy_kubeconfig: Path
    images: list[Path]
    runtime_spec: Path


def start_node(site: Site, node: Node, kubeconfig: Path, kit: NodeKit) -> None:
    folder = site.folder / node.name
    (folder / "cni").mkdir(parents=True)
    containerd = _CONTAINERD.format(
        pause_image=PAUSE_IMAGE,
        plain_runtime=PLAIN_RUNTIME,
        cni_plugins=site.tools.cni_plugins,
        cni_config=folder / "cni",
        runtime_spec=kit.runtime_spec,
    )
    (folder / "containerd.toml").write_text(containerd)
    (folder / "cni/lab.conflist").write_text(json.dumps(_pod_network(node)))
    (folder / "kubelet.json").write_text(json.dumps(_kubelet(kit.ca)))
    (folder / "kube-proxy.json").write_text(json.dumps(_kube_proxy(kit.proxy_kubeconfig)))

    own_cgroups = cgroups.paths_for(site.unique(node.name))
    for cgroup in own_cgroups:
        site.ledger.note_cgroup(cgroup)
        cgroups.create(cgroup)
    plan = node_init.BootPlan(
        name=node.name,
        address=node.management_ip,
        kubeconfig=str(kubeconfig),
        programs=str(site.tools.programs),
        logs=str(site.ledger.logs),
        cgroups=list(map(str, own_cgroups)),
        images=list(map(str, kit.images)),
    )
    (folder / node_init.PLAN_FILE).write_text(json.dumps(asdict(plan)))
    site.start(node.name, node.name, *python_module(node_init.__name__), folder)


def load_image(site: Site, archive: Path) -> None:
    """Onto every node. Pods that name the RuntimeClass `plain` run it with no host folder."""
    for node in NODES:
        address = f"--address=/proc/{site.ledger.pid(node.name)}/root{node_init.CONTAINERD_SOCKET}"
        run(site.tools.programs / "ctr", address, "--namespace=k8s.io", "images", "import", archive)
    kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
    site.kubectl.apply(kind | {"metadata": {"name": PLAIN_RUNTIME}, "handler": PLAIN_RUNTIME})


def _pod_network(node: Node) -> Manifest:
    addresses = {"type": "host-local", "subnet": node.pod_subnet, "routes": [{"dst": "0.0.0.0/0"}]}
    plugin = {"type": "ptp", "mtu": MTU, "ipMasq": False, "ipam": addresses}
    return {"cniVersion": "0.4.0", "name": "lab", "plugins": [plugin]}


def _kubelet(ca: Path) -> Manifest:
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{node_init.CONTAINERD_SOCKET}",
        "authentication": {"anonymous": {"enabled": False}, "x509": {"clientCAFile": str(ca)}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [CONTROL_IP],
        "clusterDomain": "cluster.local",
        "cgroupDriver": "cgroupfs",
        # Leave the host alone: fail rather than set a sysctl, and keep out its resolver.
        "protectKernelDefaults": True,
        "makeIPTablesUtilChains": False,
        "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        # Put up with the host: its swap, its full disk, and no CAP_SYS_RESOURCE.
        "failCgroupV1": False,
        "failSwapOn": False,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": dict.fromkeys(
            ("nodefs.available", "nodefs.inodesFree", "imagefs.available"), "0%"
        ),
        "oomScoreAdj": 0,
        "maxOpenFiles": 20_000,
    }


def _kube_proxy(kubeconfig: Path) -> Manifest:
    return {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": str(kubeconfig)},
        "mode": "nftables",
        "clusterCIDR": POD_NETWORK,
        "oomScoreAdj": 0,
        # Zeros leave the host's connection tracking as it is.
        "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
    }
