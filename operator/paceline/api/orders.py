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
    peers: tuple[str, ...] = ()
    """The nodes to probe."""
    partners: tuple[str, ...] = ()
    """The nodes with which it shares a job that may be moved. The plan applies towards these."""
    plan: PathPlan = PathPlan()


class Reply(Model):
    member: bool = False
    """Whether a Fabric names the node. If so, the orders that it has are renewed."""
    orders: AgentConfig | None = None
    """Only if they differ from those."""
    strangers: tuple[str, ...] = ()
    """The reported pods that this operator does not follow. They may be another's."""


PLAIN_REPLY = Reply()


Orders = AgentConfig  # its name in the first release
