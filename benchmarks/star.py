"""Hosts in network namespaces around one switch, with every link capped both ways."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paceline.wire.directive import Endpoint
from paceline_lab import paths
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.startup import lack_of_privilege
from paceline_lab.cluster.topology import MTU
from paceline_lab.host import LabError, run
from paceline_lab.janitor import Janitor
from paceline_lab.ledger import Ledger

SWITCH = "switch"
INTERFACE = "uplink"


class Star:
    def __init__(self, site: Site, hosts: int) -> None:
        self.site, self.hosts = site, [f"host-{number}" for number in range(hosts)]
        self.key_file = site.folder / "key"
        self.key_file.write_text(secrets.token_hex())
        site.add_host(SWITCH, {})
        site.ip(
            SWITCH,
            f"link add ports mtu {MTU} up type bridge",
            f"address add {self.address(SWITCH)}/24 dev ports",
        )
        for host in self.hosts:
            site.add_host(host, {})
            peer = f"name {INTERFACE} mtu {MTU} netns {site.unique(host)}"
            site.ip(SWITCH, f"link add {host} mtu {MTU} master ports up type veth peer {peer}")
            site.ip(
                host,
                f"address add {self.address(host)}/24 dev {INTERFACE}",
                f"link set {INTERFACE} up",
            )

    def address(self, host: str) -> str:
        return f"10.90.0.{254 if host == SWITCH else 1 + self.hosts.index(host)}"

    def cap(self, megabits: int | None) -> None:
        queue = f"tbf rate {megabits}mbit burst 128kb latency 200ms" if megabits else "pfifo"
        for host in self.hosts:
            for place, link in (SWITCH, host), (host, INTERFACE):
                command = f"tc qdisc replace dev {link} root {queue}"
                run(*self.site.inside(place), *command.split())

    def start_aggregator(self, host: str) -> Endpoint:
        """With the command that the chart's pods run."""
        endpoint, log = Endpoint(self.address(host), 9420), self.site.ledger.log(host)
        command = Path(sys.executable).with_name("paceline-agent"), "aggregate"
        flags = f"--key-file={self.key_file}", f"--address={endpoint.address}"
        self.site.start(host, host, *command, *flags, "--metrics-port=9421")
        self.site.wait_until("the aggregator listens", lambda: "Listening" in log.read_text())
        return endpoint


@contextmanager
def star(hosts: int) -> Iterator[Star]:
    if reason := lack_of_privilege():
        raise LabError(reason)
    site = Site(paths.cache_folder() / f"star-{os.getpid()}")
    Ledger.create(site.folder)
    with Janitor(site.folder):
        yield Star(site, hosts)
