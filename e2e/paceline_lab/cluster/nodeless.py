"""A real control plane with no nodes, and the operator as a process beside it.

It starts in seconds, and holds more jobs than the lab could run. Pods are made, but never start.
"""

import json
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from paceline_lab.cluster.control_plane import start_control_plane
from paceline_lab.cluster.credentials import Credentials
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import CONTROL_IP, CONTROL_PLANE
from paceline_lab.install import NAMESPACE
from paceline_lab.janitor import Janitor
from paceline_lab.ledger import Ledger
from paceline_lab.paths import CHART
from paceline_lab.tools import fetch_tools

# The others would evict the pods of nodes that are only objects.
_CONTROLLERS = "job", "garbage-collector", "namespace", "serviceaccount", "resourcequota"
_LOOPBACK = "127.0.0.1"


@contextmanager
def nodeless_cluster(folder: Path, *helm_flags: str) -> Iterator[Site]:
    """With the chart installed, though none of its pods runs."""
    site = Site(folder)
    fetch_tools(print)
    Ledger.create(folder)
    with Janitor(folder):
        site.add_host(CONTROL_PLANE, {})
        site.ip(CONTROL_PLANE, f"address add {CONTROL_IP}/32 dev lo")
        controllers = [f"{name}-controller" for name in _CONTROLLERS]
        start_control_plane(site, Credentials(folder / "credentials"), only=controllers)
        system = site.kubectl.within(NAMESPACE)
        system.helm("install", "paceline", CHART, "--create-namespace", "--no-hooks", *helm_flags)
        system("wait", "--for=condition=Established", "customresourcedefinitions", "--all")
        system("apply", "--filename", CHART / "policies")
        yield site


class LocalOperator:
    """It has the rights of the chart's account, and listens on the loopback."""

    def __init__(self, site: Site, name: str = "operator") -> None:
        import trustme

        self._site, self._name, self.folder = site, name, site.folder / name
        self.folder.mkdir(exist_ok=True)
        self.report_port, self._metrics_port = _free_port(), _free_port()
        self.ca, self.certificate = self.folder / "ca.crt", self.folder / "tls.pem"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(str(self.ca))
        pair = authority.issue_cert(_LOOPBACK).private_key_and_cert_chain_pem
        pair.write_to_path(str(self.certificate))

    @property
    def url(self) -> str:
        return f"https://{_LOOPBACK}:{self.report_port}"

    def start(self, *flags: str, server: str | None = None, wait: bool = True) -> None:
        """`server` is another way to the API server."""
        site, kubeconfig = self._site, self.folder / "kubeconfig"
        config = json.loads(site.kubectl.kubeconfig.read_text())
        token = site.kubectl.within(NAMESPACE)("create", "token", "paceline-operator")
        config["users"][0]["user"] = {"token": token.strip()}
        config["clusters"][0]["cluster"] |= {"server": server} if server else {}
        kubeconfig.write_text(json.dumps(config))
        command = (
            str(Path(sys.executable).with_name("paceline")),
            *("operator", f"--address={_LOOPBACK}"),
            *(f"--tls-cert={self.certificate}", f"--tls-key={self.certificate}"),
            *(f"--report-port={self.report_port}", f"--metrics-port={self._metrics_port}"),
            f"--agent-account={NAMESPACE}:paceline-agent",
            f"--recordings={self.folder / 'recordings'}",
            "--lease=paceline-operator",
            *flags,
        )
        environment = {
            "PATH": os.environ["PATH"],
            "KUBECONFIG": str(kubeconfig),
            "POD_ID": self._name,
        }
        site.ledger.start(self._name, command, environment)
        if wait:
            site.wait_until("the operator is ready", self._is_ready)

    def kill(self) -> None:
        self._site.ledger.kill(self._name)

    def metric(self, name: str, **labels: str) -> float:
        return total(self._get("/metrics").text, name, **labels)

    def _is_ready(self) -> bool:
        try:
            return self._get("/readyz").is_success
        except httpx.TransportError:
            return False

    def _get(self, path: str) -> httpx.Response:
        url = f"http://{_LOOPBACK}:{self._metrics_port}{path}"
        return httpx.get(url, trust_env=False, timeout=60)


def total(page: str, name: str, **labels: str) -> float:
    """Of the series on a page of metrics that have this name and these labels."""
    own = "\n".join(line for line in page.splitlines() if line.startswith(name))
    samples = (s for family in text_string_to_metric_families(own) for s in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def _free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])
