"""What each node's agent is told of its Fabric: only its own part, and only what has changed."""

import hashlib
import hmac
from collections import defaultdict
from collections.abc import Sequence

from paceline.api.fabric import Fabric
from paceline.api.orders import AgentConfig, PlanUpdate, Reply
from paceline.api.paths import PathPlan, Pin
from paceline.fabric.tenants import Tenant, partners, probe_peers
from paceline.wire.paths import PathReport

# An agent checks its routes to every node that it is told of, so that a mistake shows before any
# job needs them.
_NODES_CHECKED = 16
UP_TO_DATE = Reply(member=True)


class AgentConfigs:
    """Made anew when the Fabric's spec or its tenants change."""

    def __init__(self, fabric: Fabric, tenants: Sequence[Tenant], secret: bytes) -> None:
        self.fabric, self._tenants, self.base = (
            fabric,
            tenants,
            base_revision(fabric, tenants, secret),
        )
        self._key = hmac.new(secret, fabric.metadata.uid.encode(), "sha256").hexdigest()
        self._peers = probe_peers(fabric.spec, tenants)
        self._places = {node.name: place for place, node in enumerate(fabric.spec.nodes)}
        self._plan, self._pins = PathPlan(), defaultdict[str, list[Pin]](list)

    @property
    def revision(self) -> str:
        return f"{self.base}.{self._plan.generation}"

    def set_plan(self, plan: PathPlan) -> None:
        self._plan = plan
        self._pins.clear()
        for pin in plan.pins:
            self._pins[pin.node].append(pin)

    def reply(self, node: str, report: PathReport | None) -> Reply:
        if node not in self._places or (report and report.revision == self.revision):
            return UP_TO_DATE
        plan = self._plan.replace(pins=tuple(self._pins.get(node, ())))
        if report and report.takes_plan_updates and report.revision.startswith(self.base):
            return Reply(member=True, plan_update=PlanUpdate(revision=self.revision, plan=plan))

        spec, place = self.fabric.spec, self._places[node]
        peers, shared = self._peers.get(node, ()), partners(node, self._tenants)
        places = {(place + n) % len(spec.nodes) for n in range(_NODES_CHECKED + 1)}
        places |= {self._places[other] for other in (*peers, *shared)}
        config = AgentConfig(
            revision=self.revision,
            node=node,
            key=self._key,
            spec=spec.replace(nodes=tuple(spec.nodes[place] for place in sorted(places))),
            peers=peers,
            partners=shared,
            plan=plan,
        )
        return Reply(member=True, orders=config)


def base_revision(fabric: Fabric, tenants: Sequence[Tenant], secret: bytes) -> str:
    jobs = sorted((tenant.name, tenant.nodes, tenant.movable) for tenant in tenants)
    facts = repr((fabric.metadata.uid, fabric.metadata.generation, jobs)).encode()
    return hashlib.sha256(secret + facts).hexdigest()[:16]
