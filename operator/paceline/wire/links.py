"""What a rank's probe measures, and how its rates are put into words."""

from typing import Literal, NamedTuple

Use = Literal["ring", "tree", "transfers"]
"""What a process group sends over a link. A `tree` link is one of NCCL's that the ring lacks."""


class Link(NamedTuple):
    """What a rank has measured towards a peer on another node, for one of its process groups."""

    peer: int
    ring_nodes: int
    """How many nodes the group spans."""
    step_bytes: int
    """What the group sends over the link in a step. 0 if that is not known, as for transfers."""
    mbps: float
    """The rate by the job's own interface, or by NCCL."""
    multipath_mbps: float | None
    """The rate by all interfaces. None for a link that `Multipath` would not use."""
    is_limited: bool
    """Whether the network held it to that rate, and not a lack of CPU."""
    is_troubled: bool
    """Whether some connections were far slower than the others."""
    group: str = ""
    """The group's name, as in `Wait.group`."""
    use: Use = "ring"
    backend: str = ""
    rails: int = 1
    """How many GPUs at each end have shared the work. Each may have a NIC of its own."""
    connections: int = 0
    """How many TCP connections were opened. Each has drawn a path through the fabric."""
    slow_connections: int = 0
    """How many of them were far slower than the usual one."""
    slow_mbps: float = 0.0
    """What those carried together, which is their path's rate if they share one. 0 on NCCL."""
    has_trees: bool = False
    """Whether the group's all-reduces may take NCCL's trees."""


def rounded_rate(mbps: float) -> float:
    """A rate to three significant digits, so that no slow link is rounded to nothing."""
    return float(f"{mbps:.3g}")


def rate_in_words(mbps: float) -> str:
    rate = rounded_rate(mbps)
    return f"{rate / 1000:g} Gbit/s" if rate >= 1000 else f"{rate:g} Mbit/s"
