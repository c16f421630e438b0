"""One lab's place on this machine: its folder, and the namespaces of its hosts."""

import hashlib
import os
import socket
from collections.abc import Callable, Mapping
from pathlib import Path

from paceline_lab import relay
from paceline_lab.cluster.topology import CONTROL_PLANE, Node
from paceline_lab.host import Argument, python_module, run, wait_until
from paceline_lab.kubectl import Kubectl
from paceline_lab.ledger import Ledger
from paceline_lab.tools import cached_tools


class Site:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ledger = Ledger(folder)
        self.tools = cached_tools()
        self.kubectl = Kubectl(folder / "kubeconfig", scratch=folder / "clients")
        self._id = hashlib.sha256(bytes(folder)).hexdigest()[:6]

    @property
    def switch_access(self) -> Path:
        """What the frr driver's Secret holds. Only a lab with leaves has it."""
        return self.folder / "switch-access"

    @property
    def has_leaves(self) -> bool:
        return self.switch_access.exists()

    def spine_port(self, towards: Node) -> str:
        return towards.leaf.name if self.has_leaves else towards.name

    def unique(self, host: str) -> str:
        """A name for the host's namespace and cgroups that no other lab has."""
        return f"paceline-{self._id}-{host}"

    def add_host(self, host: str, ipv4_settings: Mapping[str, int]) -> None:
        self.ledger.note_namespace(self.unique(host))
        run("ip", "netns", "add", self.unique(host))
        self.ip(host, "link set lo up")
        writes = (f"echo {value} > /proc/sys/net/ipv4/{k}" for k, value in ipv4_settings.items())
        run(*self.inside(host), "sh", "-e", stdin="\n".join(writes))

    def ip(self, host: str, *commands: str) -> None:
        run(*self.inside(host), "ip", "-batch", "-", stdin="\n".join(commands) + "\n")

    def inside(self, host: str) -> list[Argument]:
        """Put before a command, runs it on the host's network."""
        return ["nsenter", f"--net=/run/netns/{self.unique(host)}"]

    def start(self, name: str, host: str, *command: Argument, stdin: int | None = None) -> None:
        # The user's proxy and kubeconfig settings must not reach the cluster's programs.
        environment = {"PATH": os.environ["PATH"]}
        self.ledger.start(name, [*self.inside(host), *command], environment, stdin)

    def open_door(self, address: str, port: int) -> str:
        """A port on the host's loopback that leads to this one on the control plane."""
        with socket.create_server(("127.0.0.1", 0)) as door:
            program = *python_module(relay.__name__), address, str(port)
            self.start(f"relay-{port}", CONTROL_PLANE, *program, stdin=door.fileno())
            return f"127.0.0.1:{door.getsockname()[1]}"

    def wait_until(self, what: str, condition: Callable[[], object]) -> None:
        """Stops waiting as soon as a part of the lab dies."""

        def holds() -> bool:
            self.ledger.check_processes()
            return bool(condition())

        wait_until(what, holds, timeout_s=300)
