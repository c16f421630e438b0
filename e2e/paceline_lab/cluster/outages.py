"""Faults of the cluster itself: its API server, and whole nodes."""

import json

from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import CONTROL_PLANE, NODES, Node
from paceline_lab.host import run, succeeds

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
