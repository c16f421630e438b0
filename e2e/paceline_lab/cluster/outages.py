"""Faults of the cluster itself: its API server, the operator, and whole nodes."""

import contextlib
import json
import os
from pathlib import Path

from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import CONTROL_PLANE, NODES, Node
from paceline_lab.host import LabError, run, succeeds
from paceline_lab.install import NAMESPACE

_API_SERVER = "kube-apiserver"


def kill_api_server(site: Site) -> None:
    if command := site.ledger.kill(_API_SERVER):
        (site.folder / f"{_API_SERVER}.json").write_text(json.dumps(command))


def restart_api_server(site: Site) -> None:
    """If it was killed."""
    if (file := site.folder / f"{_API_SERVER}.json").exists():
        site.start(_API_SERVER, CONTROL_PLANE, *json.loads(file.read_text()))
        file.unlink()
        site.wait_until(
            "the API server is back", lambda: succeeds(lambda: site.kubectl("get", "--raw=/readyz"))
        )


def isolate(site: Site, node: Node) -> None:
    """Its pods run on, and are back as they were when it is."""
    chains = (
        f"add chain ip lost {hook} {{ type filter hook {hook} priority -400; policy drop; }}"
        for hook in ("prerouting", "output")
    )
    own_traffic = (
        "add rule ip lost prerouting iif lo accept",
        "add rule ip lost output oif lo accept",
    )
    _nft(site, node, "add table ip lost", *chains, *own_traffic)


def rejoin_all(site: Site) -> None:
    for node in NODES:
        _nft(site, node, "add table ip lost", "delete table ip lost")


def _nft(site: Site, node: Node, *script: str) -> None:
    run(*site.inside(node.name), site.tools.programs / "nft", "-f", "-", stdin="\n".join(script))


def signal_operator(site: Site, pod: str, number: int) -> None:
    """From outside its container, whose first process takes no such signal from within."""
    uid = site.kubectl.within(NAMESPACE).get("pod", pod)["metadata"]["uid"]
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it may have ended since
            in_pod = uid in (process / "cgroup").read_text()
            if in_pod and "operator" in (process / "cmdline").read_text().split("\0"):
                return os.kill(int(process.name), number)
    raise LabError(f"{pod} runs no operator")


def leader(site: Site) -> str:
    lease = site.kubectl.within(NAMESPACE).get("lease", "paceline-operator")
    return str(lease["spec"].get("holderIdentity", ""))
