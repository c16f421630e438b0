"""Messages between two pods across the lab's four spines, with no cluster around them."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from paceline_lab import paths
from paceline_lab.cluster import faults, routes
from paceline_lab.cluster.network import build_network
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import MTU, NODES, SPINES
from paceline_lab.demo.script import SLOW_MEGABITS, SPINE_MEGABITS
from paceline_lab.janitor import Janitor
from paceline_lab.ledger import Ledger
from stream_end import MESSAGE_BYTES, WAYS

_ENDS = NODES[0], NODES[1]
_MEGABITS = 8e-6 * MESSAGE_BYTES
_MPTCP_SUBFLOWS = 8

Spans = list[tuple[float, float]]


def measure_streams(placements: int) -> dict[str, float]:
    with _two_pods() as site:
        figures = {f"{way}_gbps": _MEGABITS / _usual_ms(site, way, 3) for way in WAYS}
        for spine in SPINES:
            faults.throttle_spine(site, spine, SPINE_MEGABITS)

        routes.lay_out(site, *_ENDS, SPINES[:1])
        first, second = _megabits(_run(site, ["multipath"] * 2, 10))
        figures["two_jobs_apart"] = abs(first - second) / max(first, second)
        sprayed, plain = _megabits(_run(site, ["multipath", "tcp"], 10))
        figures["plain_tcp_share"] = plain / (sprayed + plain)

        limit_ms = 1000 * _MEGABITS / (SLOW_MEGABITS + SPINE_MEGABITS * (len(SPINES) - 1))
        for placement in range(placements):
            slow = SPINES[placement % len(SPINES)]
            faults.throttle_spine(site, slow, SLOW_MEGABITS)
            for way in WAYS:
                # One connection has one path, and is given the slow one: its worst placement.
                routes.lay_out(site, *_ENDS, [slow] if way == "tcp" else SPINES)
                over = _usual_ms(site, way, 0.1 if way == "tcp" else 2) / limit_ms
                figures[f"{way}_over_limit"] = max(over, figures.get(f"{way}_over_limit", 0))
            faults.throttle_spine(site, slow, SPINE_MEGABITS)
    return figures


@contextmanager
def _two_pods() -> Iterator[Site]:
    site = Site(paths.cache_folder() / f"streams-{os.getpid()}")
    Ledger.create(site.folder)
    with Janitor(site.folder):
        build_network(site)
        for node in _ENDS:
            pod, subnet = f"pod-{node.number}", node.pod_subnet.removesuffix(".0/24")
            site.add_host(pod, {})
            peer = f"name eth0 mtu {MTU} netns {site.unique(pod)}"
            site.ip(
                node.name,
                f"link add pod mtu {MTU} up type veth peer {peer}",
                f"address add {subnet}.254/24 dev pod",
            )
            addresses = [f"{subnet}.{n + 1}" for n in range(_MPTCP_SUBFLOWS)]
            site.ip(
                pod,
                "link set eth0 up",
                *(f"address add {address}/24 dev eth0" for address in addresses),
                f"route add default via {subnet}.254",
                f"mptcp limits set subflows {_MPTCP_SUBFLOWS}",
                *(f"mptcp endpoint add {address} subflow" for address in addresses[1:]),
            )
        yield site


def _run(site: Site, ways: Sequence[str], seconds: float) -> list[Spans]:
    """Side by side. For each, when its messages began and ended."""

    def start(pod: str, way: str, meeting: Path, *flags: str) -> subprocess.Popen[str]:
        program = sys.executable, Path(__file__).with_name("stream_end.py"), way, meeting
        command = [*site.inside(pod), *program, *flags]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )

    meetings = [site.folder / f"meeting-{time.time_ns()}-{n}" for n in range(len(ways))]
    how_long = f"--send-for={seconds}"
    receivers = [start("pod-2", *each) for each in zip(ways, meetings, strict=True)]
    senders = [start("pod-1", *each, how_long) for each in zip(ways, meetings, strict=True)]
    try:
        lines = [sender.communicate(timeout=120)[0].splitlines() for sender in senders]
    finally:
        for process in *receivers, *senders:
            process.kill()
            process.wait()
    return [[(float(a), float(b)) for a, b in map(str.split, own)] for own in lines]


def _usual_ms(site: Site, way: str, seconds: float) -> float:
    (spans,) = _run(site, [way], seconds)
    return 1000 * median(ended - began for began, ended in spans)


def _megabits(streams: Sequence[Spans]) -> list[float]:
    """What each has carried while all were running."""
    first, last = max(s[0][0] for s in streams), min(s[-1][1] for s in streams)
    return [
        sum(_MEGABITS * max(0, min(b, last) - max(a, first)) / (b - a) for a, b in spans)
        for spans in streams
    ]
