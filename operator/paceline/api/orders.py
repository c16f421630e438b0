"""Operator to agent, in the reply to a report: what to probe, and the plan to keep."""

from pydantic import Field

from paceline.api.base import Model
from paceline.api.fabric import FabricSpec
from paceline.api.paths import PathPlan


class AgentConfig(Model):
    revision: str
    node: str
    key: str = Field(repr=False)
    """Shared by one Fabric's agents, which answer no probe that is not signed with it."""
    spec: FabricSpec
    """With only the nodes that this one needs to know of."""
    peers: tuple[str, ...] = ()
    """The nodes to probe."""
    partners: tuple[str, ...] = ()
    """The nodes with which it shares a job that may be moved. The plan applies towards these."""
    plan: PathPlan = PathPlan()


class PlanUpdate(Model):
    revision: str
    plan: PathPlan


class Reply(Model):
    member: bool = False
    """Whether a Fabric names the node. If so, the config that it has is renewed."""
    orders: AgentConfig | None = None
    """A new config, if that has changed."""
    plan_update: PlanUpdate | None = None
    """In its place, if only the plan has changed."""
    strangers: tuple[str, ...] = ()
    """The reported pods that this operator does not follow. They may be another's."""
    stride: int = Field(1, ge=1)
    """A busy operator asks for at most one step in this many of a large job."""


PLAIN_REPLY = Reply()


Orders = AgentConfig  # its name in the first release
