"""Agent to operator: what a node has measured of its Fabric, and what it has made of the plan."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    """The last few seconds of probes to one peer over one path."""

    peer: str
    path: str
    sent: int
    lost: int = 0
    marked: int = 0
    dead: bool = False
    """None of the latest was answered."""
    least_rtt_ms: float | None = None
    rtt_ms: float | None = None
    trains_mbps: tuple[float, ...] = ()
    held_back: bool = False
    """The path spaced out every train. Otherwise their rates may be the sender's own."""


@dataclass(frozen=True, kw_only=True)
class UplinkLoad:
    path: str
    sent_mbps: float
    received_mbps: float


@dataclass(frozen=True, kw_only=True)
class BusyBucket:
    """A slice of the flows' hashes that carries traffic to a peer."""

    peer: str
    path: str
    position: float
    """Its middle, from 0 to 1."""


@dataclass(frozen=True)
class Misconfiguration:
    """What keeps a Fabric from working, as a condition's reason and message."""

    reason: str
    message: str


@dataclass(frozen=True, kw_only=True)
class PathReport:
    revision: str
    """Of the config that it has."""
    takes_plan_updates: bool = False
    """The first release's agents do not, and are sent a whole config with each plan."""
    generation: int | None = None
    """Of the plan that the node's routes were read back to follow."""
    flaw: Misconfiguration | None = None
    probes: tuple[ProbeResult, ...] = ()
    loads: tuple[UplinkLoad, ...] = ()
    buckets: tuple[BusyBucket, ...] = ()


Flaw = Misconfiguration  # its name in the first release
