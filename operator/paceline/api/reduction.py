"""The aggregators that a Fabric offers, and a job's plan for them."""

from typing import Literal

from pydantic import ConfigDict, Field

from paceline.api.base import Address, Model, rule, validated_by

AGGREGATOR_PORT = 9420


class Aggregator(Model):
    model_config = ConfigDict(
        json_schema_extra=validated_by(
            rule("has(self.address) != has(self.pod)", "needs either an address or a pod")
        )
    )

    name: str = Field(pattern=r"^[A-Za-z0-9][-.\w]*$", max_length=63)
    """As it appears in plans."""
    address: Address | None = None
    """Where the jobs' pods reach it, if it runs outside the cluster."""
    pod: str | None = Field(default=None, min_length=1, max_length=253)
    """One of the chart's, such as `paceline-aggregator-0`."""
    port: int = Field(default=AGGREGATOR_PORT, ge=1, le=65_535)
    """Its TCP port."""
    link_mbps: int = Field(ge=1, le=10_000_000)
    """The rate of its own link, each way, which every node's gradients cross."""
    sum_mbps: int = Field(default=5000, ge=1, le=10_000_000)
    """The most that its CPU core can take in. `make bench-reduction` measures it."""


class AggregatorStatus(Model):
    name: str
    """The aggregator."""
    address: str | None = None
    """Where it is, if it can be used."""
    node: str | None = None
    """Its pod's node, whose link it shares with any job there."""
    problem: str | None = None
    """Why it cannot be used."""
    jobs: tuple[str, ...] = ()
    """The jobs that use it, as `namespace/name`."""


class AggregatorShare(Model):
    name: str
    """The aggregator."""
    address: str
    """Its address."""
    port: int
    """Its port."""
    share: int
    """Its part of the job's messages, against the others'."""


class ReductionPlan(Model):
    mode: Literal["aggregator", "collnet"]
    """Where gradients are summed."""
    aggregators: tuple[AggregatorShare, ...] = ()
    """Those that share the work."""
    nodes: int
    """How many nodes the job's ranks are on."""
    link_mbps: float
    """The rate at which the ring was seen to move over its slowest link."""
