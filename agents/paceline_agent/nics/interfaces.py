"""Plain interfaces, with the kernel's own counters for them, their queues and TCP."""

import contextlib
import re
from pathlib import Path

from paceline.telemetry.counters import Port
from paceline_agent.nics.ethtool import driver_statistics

MAX_INTERFACES = 32

# They come and go with pods, and lead nowhere but to those.
_OF_A_POD = re.compile(r"lo$|veth|cali|lxc|gke|eni[0-9a-f]{8}|azv|cni|docker|kube-")
_KERNEL_COUNTERS = "tx_dropped", "rx_crc_errors", "rx_missed_errors"


def interfaces() -> list[Port]:
    from pyroute2 import IPRoute

    with IPRoute() as netlink:
        links = [link for link in netlink.get_links() if link.get("state") == "up"]
        queues = {
            queue["index"]: queue.get("TCA_STATS") or {}
            for queue in netlink.get_qdiscs()
            if queue["parent"] == 0xFFFFFFFF  # the root
        }
    ports = []
    for link in links:
        if not _OF_A_POD.match(name := link.get("ifname")):
            totals, queue = link.get("stats64"), queues.get(link["index"], {})
            counters = {counter: totals[counter] for counter in _KERNEL_COUNTERS}
            counters |= {
                "qdisc_drops": queue.get("drop"),
                "qdisc_overlimits": queue.get("overlimits"),
            }
            port = Port(
                device=name,
                rate_gbps=_rate_gbps(name),
                tx_bytes=totals["tx_bytes"],
                rx_bytes=totals["rx_bytes"],
                counters=counters | driver_statistics(name) | _tcp_counters(),
            )
            ports.append(port)
    return ports[:MAX_INTERFACES]


def _rate_gbps(interface: str) -> float | None:
    with contextlib.suppress(OSError, ValueError):
        if (megabits := int(Path("/sys/class/net", interface, "speed").read_text())) > 0:
            return megabits / 1000
    return None


def _tcp_counters() -> dict[str, int]:
    """For the whole node, so each port carries them. Pods with their own network do not count."""
    with contextlib.suppress(OSError, ValueError):
        lines = Path("/proc/net/snmp").read_text().splitlines()
        names, values = (line.split() for line in lines if line.startswith("Tcp:"))
        return {"RetransSegs": int(values[names.index("RetransSegs")])}
    return {}
