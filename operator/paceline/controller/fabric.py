"""Brings one Fabric up to date. It is the only writer of the plan that all jobs share."""

import asyncio
import contextlib
import hashlib
import hmac
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta

from paceline import kube
from paceline.api.base import Manifest
from paceline.api.fabric import RELEASE_ANNOTATION, RESTORE_FINALIZER, Fabric
from paceline.api.orders import AgentConfig
from paceline.api.paths import FabricStatus
from paceline.controller import metrics
from paceline.controller.aggregators import Aggregators
from paceline.controller.cluster import Cluster
from paceline.controller.drivers import DriverSettings
from paceline.controller.tenancy import tenants_of
from paceline.drivers.base import DriverError
from paceline.drivers.linux import LinuxDriver
from paceline.drivers.rollout import Progress, Rollout
from paceline.fabric.decision import FabricInputs, decide
from paceline.fabric.health import fabric_events, with_readiness
from paceline.fabric.probe_history import ProbeHistory
from paceline.fabric.strategies import STRATEGIES
from paceline.fabric.tenants import Tenant, partners, probe_peers
from paceline.fabric.validation import some_of, written_problem
from paceline.wire.paths import Misconfiguration, PathReport

_NODES_LISTED_EVERY = timedelta(seconds=30)
_AGENTS_ANSWER_IN = timedelta(seconds=10)


class FabricReconciler:
    def __init__(
        self, cluster: Cluster, drivers: DriverSettings, aggregators: Aggregators, secret: bytes
    ) -> None:
        self._aggregators = aggregators
        self._cluster, self._drivers, self._secret = cluster, drivers, secret
        self._watch, self._started = ProbeHistory(), datetime.now(UTC)
        self._rollout: tuple[int, Rollout] | None = None
        self._unknown_nodes: tuple[datetime, int, Misconfiguration | None] | None = None
        self._problem: Misconfiguration | None = None

        self._briefed: Fabric | None = None
        self._tenants: Sequence[Tenant] = ()
        self._peers: Mapping[str, tuple[str, ...]] = {}
        self._revision = ""

    def hear(self, node: str, report: PathReport | None) -> AgentConfig | None:
        """Take a member's report, and give it its config unless it has them."""
        if report:
            self._watch.hear(node, report, datetime.now(UTC))
        fabric = self._briefed
        if not fabric or (report and report.revision == self._revision):
            return None
        if node not in fabric.spec.by_name:
            return None
        plan = fabric.status.plan
        return AgentConfig(
            revision=self._revision,
            node=node,
            key=hmac.new(self._secret, fabric.metadata.uid.encode(), "sha256").hexdigest(),
            spec=fabric.spec,
            peers=self._peers.get(node, ()),
            partners=partners(node, self._tenants),
            plan=plan.replace(pins=tuple(pin for pin in plan.pins if pin.node == node)),
        )

    async def reconcile(self, body: Manifest, fabric: Fabric, elders: Sequence[Fabric]) -> bool:
        """Whether it wrote anything. A plan is stored and guarded before any driver sees it."""
        guarded = RESTORE_FINALIZER in fabric.metadata.finalizers
        if guarded == fabric.status.restored and (
            guarded or not fabric.metadata.deletion_timestamp
        ):
            others = [name for name in fabric.metadata.finalizers if name != RESTORE_FINALIZER]
            finalizers = others if guarded else [*others, RESTORE_FINALIZER]
            await self._cluster.set_finalizers(kube.FABRICS, body, finalizers)
            return True

        mistake = written_problem(fabric.spec, elders)
        if fabric.spec.paths:
            if not mistake or not fabric.status.restored:
                self._brief(fabric, mistake)
            status = await self._decide(fabric, await self._drive(fabric, mistake))
        else:
            problem, now = mistake or await self._unknown(fabric), datetime.now(UTC)
            status = with_readiness(fabric.status, problem, now.replace(microsecond=0))
        if not mistake:
            status = status.replace(
                aggregators=await self._aggregators.survey(self._cluster, fabric)
            )
        metrics.show_fabric(fabric.replace(status=status))
        if status == fabric.status:
            return False
        await self._cluster.set_status(kube.FABRICS, body, status.to_manifest())
        for event in fabric_events(fabric.status, status):
            await self._cluster.announce(fabric, event)
        return True

    async def close(self) -> None:
        if self._rollout:
            await self._rollout[1].driver.close()
        self._rollout = None

    def _brief(self, fabric: Fabric, mistake: Misconfiguration | None) -> None:
        """Agents keep the last sound spec, so that a bad edit changes nothing."""
        if mistake:
            if not self._briefed:
                return
            metadata = fabric.metadata.replace(generation=self._briefed.metadata.generation)
            fabric = fabric.replace(spec=self._briefed.spec, metadata=metadata)
        self._briefed, self._tenants = fabric, list(tenants_of(self._cluster, fabric))
        gangs = sorted((tenant.name, tenant.nodes, tenant.movable) for tenant in self._tenants)
        metadata, plan = fabric.metadata, fabric.status.plan
        facts = repr((metadata.uid, metadata.generation, plan.generation, gangs)).encode()
        revision = hashlib.sha256(self._secret + facts).hexdigest()[:16]
        if revision != self._revision:
            self._revision, self._peers = revision, probe_peers(fabric.spec, self._tenants)

    async def _drive(self, fabric: Fabric, mistake: Misconfiguration | None) -> Progress:
        if mistake and fabric.status.restored:
            return Progress(in_force=True, problem=mistake)
        try:
            if not self._rollout or self._rollout[0] != fabric.metadata.generation:
                await self.close()
                agents = LinuxDriver(self._reports, self._busy_nodes)
                driver = self._drivers.driver_for(fabric, agents)
                self._rollout = fabric.metadata.generation, Rollout(driver)
            progress = await self._rollout[1].advance(fabric.status.plan)
        except DriverError as error:
            progress = Progress(in_force=False, problem=error.problem)
        problem = (
            mistake or await self._unknown(fabric) or progress.problem or self._agents_problem()
        )
        # An edit has mended nothing until the agents have checked it.
        checked = all(report.revision == self._revision for report in self._reports().values())
        self._problem = problem or (None if checked else self._problem)
        return Progress(progress.in_force, self._problem)

    async def _decide(self, fabric: Fabric, progress: Progress) -> FabricStatus:
        moment, spec = datetime.now(UTC), fabric.spec
        heard, now = self._reports(), moment.replace(microsecond=0)
        listening = moment - self._started > _AGENTS_ANSWER_IN
        # A large fabric takes a while to survey, which reports must not wait for.
        evidence = await asyncio.to_thread(
            self._watch.look, spec, STRATEGIES[spec.strategy].minds_marks, moment
        )
        inputs = FabricInputs(
            evidence=evidence,
            tenants=self._tenants if self._briefed else list(tenants_of(self._cluster, fabric)),
            in_force=progress.in_force,
            trying_since=max(self._started, fabric.status.plan.since or self._started),
            problem=progress.problem,
            silent=[node.name for node in spec.nodes if listening and node.name not in heard],
            released=_released(fabric, now),
            now=now,
        )
        decision = decide(fabric, inputs)
        dry_run = decision.dry_run_plan
        lines = self._rollout[1].driver.commands(dry_run) if self._rollout and dry_run else []
        return decision.status.replace(dry_run=tuple(lines))

    def _reports(self) -> Mapping[str, PathReport]:
        return self._watch.latest(datetime.now(UTC))

    def _busy_nodes(self) -> set[str]:
        return {node for tenant in self._tenants if tenant.movable for node in tenant.nodes}

    def _agents_problem(self) -> Misconfiguration | None:
        problems = {node: report.flaw for node, report in self._reports().items() if report.flaw}
        if not problems:
            return None
        node = min(problems)
        others = f" {len(problems) - 1} more nodes have a problem." * (len(problems) > 1)
        return Misconfiguration(
            problems[node].reason, f"On {node}: {problems[node].message}.{others}"
        )

    async def _unknown(self, fabric: Fabric) -> Misconfiguration | None:
        now, generation = datetime.now(UTC), fabric.metadata.generation
        last = self._unknown_nodes
        if not last or last[1] != generation or now - last[0] > _NODES_LISTED_EVERY:
            silent = sorted(fabric.spec.by_name.keys() - self._reports().keys())
            known = await self._cluster.api.names(kube.NODES) if silent else set()
            unknown = [name for name in silent if name not in known]
            problem = Misconfiguration(
                "UnknownNode", f"The cluster has no node {some_of(unknown)}."
            )
            last = self._unknown_nodes = now, generation, problem if unknown else None
        return last[2]


def _released(fabric: Fabric, now: datetime) -> bool:
    with contextlib.suppress(KeyError, ValueError, TypeError):
        if now < datetime.fromisoformat(fabric.metadata.annotations[RELEASE_ANNOTATION]):
            return True
    return fabric.metadata.deletion_timestamp is not None
