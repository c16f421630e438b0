"""The faults of `bench-routes`. A placement's number is the seed that says where each one lies."""

import random
from collections.abc import Callable
from itertools import permutations

from paceline_lab.cluster import faults, routes
from paceline_lab.cluster.site import Site
from paceline_lab.cluster.topology import NODES, SPINES
from paceline_lab.demo.script import SLOW_MEGABITS
from route_jobs import Job

Fault = Callable[[Job, int], None]
"""Takes a running job and a placement, and cuts some links to a tenth of their rate."""


def slow_pair(job: Job, placement: int) -> None:
    """Two neighbours in the job's ring."""
    rank = _rank_at(placement)
    node, neighbour = job.nodes[rank], job.nodes[(rank + 1) % len(job.nodes)]
    job.tell(f"Slowing the pair {node.name} and {neighbour.name}.")
    faults.throttle_pair(job.site, node, neighbour, SLOW_MEGABITS)


def slow_spine(job: Job, placement: int) -> None:
    """The spine that carries most of the job's bytes."""
    hash_flows_anew(job.site, placement)
    before = routes.forwarded_bytes(job.site)
    job.next_steps(1)
    spine = routes.busiest_spine(job.site, before)
    job.tell(f"Slowing {spine.name}.")
    faults.throttle_spine(job.site, spine, SLOW_MEGABITS)


def slow_uplink(job: Job, placement: int) -> None:
    """Of one node's four links to the spines, the one that carries most of its bytes."""
    node = job.nodes[_rank_at(placement)]
    hash_flows_anew(job.site, placement)
    before = routes.uplink_bytes(job.site, node)
    job.next_steps(1)
    spine = routes.busiest_uplink(job.site, node, before)
    job.tell(f"Slowing the link between {node.name} and {spine.name}.")
    faults.throttle_uplink(job.site, node, spine, SLOW_MEGABITS)


def no_good_path(job: Job, placement: int) -> None:
    """In turn, all of one node's uplinks, and all spines but one.

    Under the first no ring is clean. Under the second 1 in 256 is, though every probe finds some
    connections fast.
    """
    hash_flows_anew(job.site, placement)
    if placement % 2 == 0:
        node = job.nodes[_rank_at(placement)]
        job.tell(f"Slowing every uplink of {node.name}.")
        for spine in SPINES:
            faults.throttle_uplink(job.site, node, spine, SLOW_MEGABITS)
    else:
        spines = random.Random(placement).sample(SPINES, len(SPINES) - 1)
        job.tell(f"Slowing {', '.join(spine.name for spine in spines)}.")
        for spine in spines:
            faults.throttle_spine(job.site, spine, SLOW_MEGABITS)


def hash_flows_anew(site: Site, placement: int) -> None:
    dice = random.Random(placement)
    for node, peer in permutations(NODES, 2):
        routes.lay_out(site, node, peer, dice.sample(SPINES, len(SPINES)))


def pin_flows(site: Site) -> None:
    """Gives each node a spine of its own to send through, so that no run has luckier paths."""
    spine_of = dict(zip(NODES, SPINES, strict=True))
    for node, peer in permutations(NODES, 2):
        routes.lay_out(site, node, peer, [spine_of[node]])


def _rank_at(placement: int) -> int:
    """Each rank comes up once before any does again, since a place that fails twice flaps."""
    ranks = random.Random(0).sample(range(len(NODES)), len(NODES))
    return ranks[placement % len(ranks)]
