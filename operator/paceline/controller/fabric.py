"""Brings one Fabric up to date. It is the only writer of the plan that all jobs share."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from itertools import takewhile

from paceline import kube
from paceline.api.base import Manifest
from paceline.api.fabric import RELEASE_ANNOTATION, RESTORE_FINALIZER, Fabric
from paceline.api.orders import Reply
from paceline.api.paths import FabricStatus
from paceline.controller import metrics
from paceline.controller.aggregators import Aggregators
from paceline.controller.cluster import Cluster
from paceline.controller.drivers import DriverSettings
from paceline.controller.tenancy import tenants_of
from paceline.drivers.base import DriverError
from paceline.drivers.linux import LinuxDriver
from paceline.drivers.rollout import Progress, Rollout
from paceline.fabric.agent_configs import UP_TO_DATE, AgentConfigs, base_revision
from paceline.fabric.decision import FabricInputs, decide
from paceline.fabric.health import fabric_events, with_aggregators, with_readiness
from paceline.fabric.probe_history import ProbeHistory
from paceline.fabric.strategies import STRATEGIES
from paceline.fabric.tenants import Tenant
from paceline.fabric.validation import unknown_nodes, written_problem
from paceline.wire.paths import Misconfiguration, PathReport

_NODES_LISTED_EVERY = timedelta(seconds=30)
_AGENTS_ANSWER_IN = timedelta(seconds=10)
# A very large fabric is reconciled less often, so that it leaves the CPU to the jobs.
_LEAST_REST_S, _REST_OVER_WORK, _LONGEST_REST_S = 0.5, 3, 3.0


class FabricReconciler:
    def __init__(
        self, cluster: Cluster, drivers: DriverSettings, aggregators: Aggregators, secret: bytes
    ) -> None:
        self._aggregators = aggregators
        self._cluster, self._drivers, self._secret = cluster, drivers, secret
        self._name, self._probes, self._started = "", ProbeHistory(), cluster.now()
        self._rollout: tuple[int, Rollout] | None = None
        self._unknown_nodes: tuple[datetime, int, Misconfiguration | None] | None = None
        self._problem: Misconfiguration | None = None
        self._configs: AgentConfigs | None = None
        self._tenants: Sequence[Tenant] = ()

    def ingest(self, node: str, report: PathReport | None) -> Reply:
        if report:
            self._probes.add(node, report, self._cluster.now())
        leading = self._cluster.api.may_write()
        return self._configs.reply(node, report) if self._configs and leading else UP_TO_DATE

    async def reconcile(self, body: Manifest) -> float:
        """A plan is stored, and guarded by a finalizer, before any driver sees it."""
        cluster, began = self._cluster, time.process_time()
        fabric = cluster.parsed(kube.FABRICS, body)
        assert isinstance(fabric, Fabric), "the worker skips an unreadable one"
        self._name, finalizers = fabric.metadata.name, fabric.metadata.finalizers
        guarded = RESTORE_FINALIZER in finalizers
        if guarded == fabric.status.restored and (
            guarded or not fabric.metadata.deletion_timestamp
        ):
            others = [name for name in finalizers if name != RESTORE_FINALIZER]
            wanted = others if guarded else [*others, RESTORE_FINALIZER]
            await cluster.set_finalizers(kube.FABRICS, body, wanted)
            return 0

        elders = list(takewhile(lambda other: other is not fabric, cluster.fabrics()))
        mistake = written_problem(fabric.spec, elders)
        if fabric.spec.paths:
            if not mistake or not fabric.status.restored:
                self._configure_agents(fabric, mistake)
            status = await self._decide(fabric, await self._drive(fabric, mistake))
        else:
            problem, now = mistake or await self._unknown(fabric), cluster.now()
            status = with_readiness(fabric.status, problem, now.replace(microsecond=0))
        if not mistake:
            aggregators = await self._aggregators.survey(cluster, fabric)
            status = with_aggregators(status, aggregators, cluster.now().replace(microsecond=0))
        metrics.show_fabric(fabric.replace(status=status))
        if status == fabric.status:
            rest_s = _REST_OVER_WORK * (time.process_time() - began)
            return min(max(_LEAST_REST_S, rest_s), _LONGEST_REST_S)
        await cluster.set_status(kube.FABRICS, body, status.to_manifest())
        for event in fabric_events(fabric.status, status):
            await cluster.announce(kube.FABRICS, fabric.metadata, event)
        return 0

    async def close(self) -> None:
        metrics.forget_fabric(self._name)
        await self._close_driver()

    async def _close_driver(self) -> None:
        if self._rollout:
            await self._rollout[1].driver.close()
        self._rollout = None

    def _configure_agents(self, fabric: Fabric, mistake: Misconfiguration | None) -> None:
        """Agents keep the last sound spec, so that a bad edit changes nothing."""
        if not (sound := (self._configs and self._configs.fabric) if mistake else fabric):
            return
        self._tenants = list(tenants_of(self._cluster, sound))
        base = base_revision(sound, self._tenants, self._secret)
        if not self._configs or self._configs.base != base:
            self._configs = AgentConfigs(sound, self._tenants, self._secret)
        self._configs.set_plan(fabric.status.plan)

    async def _drive(self, fabric: Fabric, mistake: Misconfiguration | None) -> Progress:
        if mistake and fabric.status.restored:
            return Progress(in_force=True, problem=mistake)
        self._cluster.api.check_may_write()  # a driver changes switches, as only the leader may
        try:
            if not self._rollout or self._rollout[0] != fabric.metadata.generation:
                await self._close_driver()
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
        revision = self._configs.revision if self._configs else ""
        checked = all(report.revision == revision for report in self._reports().values())
        self._problem = problem or (None if checked else self._problem)
        return Progress(progress.in_force, self._problem)

    async def _decide(self, fabric: Fabric, progress: Progress) -> FabricStatus:
        moment, spec = self._cluster.now(), fabric.spec
        heard, now = self._reports(), moment.replace(microsecond=0)
        listening = moment - self._started > _AGENTS_ANSWER_IN
        # A large fabric takes a while to survey, which reports must not wait for.
        evidence = await asyncio.to_thread(
            self._probes.survey, spec, STRATEGIES[spec.strategy].minds_marks, moment
        )
        inputs = FabricInputs(
            evidence=evidence,
            tenants=self._tenants if self._configs else list(tenants_of(self._cluster, fabric)),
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
        return self._probes.latest(self._cluster.now())

    def _busy_nodes(self) -> set[str]:
        return {node for tenant in self._tenants if tenant.movable for node in tenant.nodes}

    def _agents_problem(self) -> Misconfiguration | None:
        problems = {node: report.flaw for node, report in self._reports().items() if report.flaw}
        if not problems:
            return None
        node = min(problems)
        message = problems[node].message
        others = f" {len(problems) - 1} more nodes have a problem." * (len(problems) > 1)
        return Misconfiguration(
            problems[node].reason, f"On {node}: {message}{'.' * (message[-1:] not in '.?')}{others}"
        )

    async def _unknown(self, fabric: Fabric) -> Misconfiguration | None:
        now, generation = self._cluster.now(), fabric.metadata.generation
        last = self._unknown_nodes
        if not last or last[1] != generation or now - last[0] > _NODES_LISTED_EVERY:
            silent = fabric.spec.by_name.keys() - self._reports().keys()
            known = await self._cluster.api.names(kube.NODES) if silent else fabric.spec.by_name
            mistake = next(unknown_nodes(fabric.spec, {*known, *self._reports()}), None)
            problem = Misconfiguration("UnknownNode", mistake) if mistake else None
            last = self._unknown_nodes = now, generation, problem
        return last[2]


def _released(fabric: Fabric, now: datetime) -> bool:
    with contextlib.suppress(KeyError, ValueError, TypeError):
        if now < datetime.fromisoformat(fabric.metadata.annotations[RELEASE_ANNOTATION]):
            return True
    return fabric.metadata.deletion_timestamp is not None
