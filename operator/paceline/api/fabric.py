"""Fabric: the network between nodes, and what the administrator allows Paceline to do with it."""

from enum import StrEnum

from pydantic import ConfigDict, Field, JsonValue

from paceline.api.base import GROUP, Address, Column, Model, Resource, immutable, rule, validated_by
from paceline.api.paths import FabricStatus
from paceline.api.reduction import Aggregator

RESTORE_FINALIZER = f"{GROUP}/restore-paths"
RELEASE_ANNOTATION = f"{GROUP}/released-until"

MAX_PATHS = 16
MAX_AGGREGATORS = 32

_NAMED_ONCE: dict[str, JsonValue] = {
    "x-kubernetes-list-type": "map",
    "x-kubernetes-list-map-keys": ["name"],
}


class Driver(StrEnum):
    LINUX = "linux"
    FRR = "frr"
    WEBHOOK = "webhook"


class StrategyName(StrEnum):
    FLOW = "Flow"
    SPRAY = "Spray"


class Switch(Model):
    host: str = Field(pattern=r"^[A-Za-z0-9][-.A-Za-z0-9]*$", max_length=253)
    """Where it takes SSH. The chart's `drivers.frr.allow` must list it."""
    port: int = Field(default=22, ge=1, le=65_535)
    """Its SSH port."""
    route_map: str = Field(default="PACELINE", pattern=r"^[A-Za-z0-9][-\w]*$", max_length=63)
    """Its outbound route map, whose entry with the description `paceline` is edited."""

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"


class Path(Model):
    name: str = Field(pattern=r"^[A-Za-z0-9][-.\w]*$", max_length=63)
    """As it appears in findings."""
    uplink: str | None = Field(default=None, pattern=r"^[^\s/]+$", max_length=15)
    """The interface that leads to it, on multi-homed nodes. The `linux` driver needs it."""
    frr: Switch | None = None
    """Its spine. The `frr` driver needs it."""


class Node(Model):
    name: str = Field(min_length=1, max_length=253)
    """The Kubernetes node."""
    addresses: tuple[Address, ...] = Field(default=(), max_length=MAX_PATHS)
    """Where it is probed: one address that every uplink reaches, or one for each path, in order,
    that is routed over that path alone. A Fabric with no paths needs none."""
    group: int | None = Field(default=None, ge=1, le=2**32 - 1)
    """The next-hop group through which the other nodes reach it. The `linux` driver needs it."""
    leaf: str | None = Field(default=None, max_length=63)
    """Nodes behind one leaf cross no spine, and so do not probe one another."""

    def address(self, path_index: int) -> str:
        return self.addresses[path_index if len(self.addresses) > 1 else 0]


class Probes(Model):
    port: int = Field(default=9418, ge=1024, le=65_534)
    """The UDP port for single packets. Trains use the next one."""
    budget_mbps: int = Field(default=10, ge=2, le=100)
    """The most that a node sends, in Mbit/s, answers included."""
    train_kib: int = Field(default=96, ge=72, le=128)
    """A train's size. It must be twice the burst that a rate limit lets through."""
    packet_bytes: int = Field(default=1400, ge=512, le=8972)
    """The payload of each packet in a train. It must fit the paths' MTU."""
    dscp: int = Field(default=0, ge=0, le=63)
    """Set it to the jobs' traffic class, so that probes wait in the same queues."""
    least_delay_ms: float = Field(default=2, ge=0.01, le=1000)
    """A round trip counts as delayed only if it is longer than another path's by this much."""


class Limits(Model):
    min_paths: int = Field(default=1, ge=1, le=MAX_PATHS)
    """The least number of paths to keep between any two nodes."""
    hold_seconds: int = Field(default=30, ge=1, le=3600)
    """How long a path must be healthy before it starts to come back. Each relapse doubles it."""
    plan_expiry_seconds: int = Field(default=900, ge=10, le=86_400)
    """How long a plan outlasts the operator. Keep it longer than an upgrade takes."""


class Webhook(Model):
    url: str = Field(pattern=r"^https://[^\s/@]+(/\S*)?$", max_length=2048)
    """This Fabric's plan at the site's controller."""


class FabricSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=validated_by(
            rule(
                "has(self.driver) ? self.paths.size() >= 2 : self.paths.size() == 0",
                "a driver needs two paths or more, and paths need a driver",
                ".paths",
            ),
            rule(
                "has(self.driver) || self.aggregators.size() > 0 || self.collnet",
                "needs a driver and paths, or aggregators, or collnet",
            ),
            rule(
                "self.?driver.orValue('') != 'linux' || self.paths.all(p, has(p.uplink))",
                "the linux driver needs an uplink for every path",
                ".paths",
            ),
            rule(
                "self.?driver.orValue('') != 'frr' || self.paths.all(p, has(p.frr))",
                "the frr driver needs a switch (frr) for every path",
                ".paths",
            ),
            rule(
                "(self.?driver.orValue('') == 'webhook') == has(self.webhook)",
                "must be given for the webhook driver, and for no other",
                ".webhook",
            ),
            rule(
                "!has(self.driver) || self.limits.minPaths <= self.paths.size()",
                "cannot exceed the number of paths",
                ".limits.minPaths",
            ),
            *(
                immutable(field, "delete the Fabric, which restores its paths, and apply it again")
                for field in ("driver", "paths", "webhook")
            ),
        )
    )

    driver: Driver | None = None
    """What moves traffic: the nodes' next-hop groups, BGP on the spines, or a controller."""
    strategy: StrategyName = StrategyName.FLOW
    """`Flow` for a few large flows. `Spray` for many, or for per-packet spraying."""
    dry_run: bool = False
    """Probe and plan, and show in `status.dryRun` what would be done."""
    move_watched_jobs: bool = False
    """Let a repair that another job agrees to go ahead, though it also moves the traffic of jobs
    whose policy only observes. Otherwise they hold it back."""
    paths: tuple[Path, ...] = Field(default=(), max_length=MAX_PATHS, json_schema_extra=_NAMED_ONCE)
    """The equal ways from any node to any other, such as spines. None, or at least two."""
    nodes: tuple[Node, ...] = Field(min_length=2, max_length=2048, json_schema_extra=_NAMED_ONCE)
    """A node may be in one Fabric."""
    probes: Probes = Probes()
    """How the paths are measured."""
    limits: Limits = Limits()
    """What no plan may overstep."""
    webhook: Webhook | None = None
    """For the `webhook` driver."""
    aggregators: tuple[Aggregator, ...] = Field(
        default=(), max_length=MAX_AGGREGATORS, json_schema_extra=_NAMED_ONCE
    )
    """Where jobs on these nodes may have their gradients summed."""
    collnet: bool = False
    """Whether the switches can sum, through SHARP. Untested on that hardware."""

    @property
    def path_names(self) -> tuple[str, ...]:
        return tuple(path.name for path in self.paths)

    @property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}


class Fabric(Resource):
    """The paths between nodes, the one plan for them that all jobs share, and the aggregators."""

    plural = "fabrics"
    short_name = "fab"
    namespaced = False
    columns = (
        Column("Driver", ".spec.driver"),
        Column("Strategy", ".spec.strategy"),
        Column("Ready", '.status.conditions[?(@.type=="Ready")].status'),
        Column("Paths", '.status.conditions[?(@.type=="PathsHealthy")].reason'),
        Column("Plan", '.status.conditions[?(@.type=="Applied")].reason'),
    )

    spec: FabricSpec
    status: FabricStatus = FabricStatus()
