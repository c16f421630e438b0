"""What a rank's probe measures."""

from typing import NamedTuple


class Link(NamedTuple):
    """What a rank has measured towards a neighbour in one of its rings, on another node."""

    peer: int
    ring_nodes: int
    step_bytes: int
    """What the ring sends over it in a step."""
    mbps: float
    """By the job's own interface, or by NCCL."""
    multipath_mbps: float | None
    """By all interfaces. Only a node's first rank in the ring measures that."""
    is_limited: bool
    """The network held it to that rate, and not a lack of CPU."""
    is_troubled: bool
    """Some connections were far slower than the others, or lost packets."""
