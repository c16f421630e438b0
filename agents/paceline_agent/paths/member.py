"""This node as a member of a Fabric: it follows its config, with or without an operator."""

import contextlib
import logging
import socket
import time
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from paceline.api.fabric import Driver
from paceline.api.orders import AgentConfig, Reply
from paceline.fabric.validation import unknown_uplinks
from paceline.wire.paths import BusyBucket, Misconfiguration, PathReport, ProbeResult
from paceline_agent.paths.expiry import Expiry
from paceline_agent.paths.loads import LoadMeter
from paceline_agent.paths.nexthops import RouteError
from paceline_agent.paths.prober import Prober
from paceline_agent.paths.state import StateFile
from paceline_agent.paths.steering import Steering, check_groups, traffic_to_peers

log = logging.getLogger(__name__)

_NOT_ENABLED = Misconfiguration("DriverDisabled", "the chart's drivers.linux.enabled is not set")


class _Routes(NamedTuple):
    follow_plan: bool = False
    buckets: tuple[BusyBucket, ...] = ()
    problem: Misconfiguration | None = None


class Member:
    def __init__(self, routes_dir: Path | None) -> None:
        """With no folder in which to keep the original routes, it changes none."""
        self._steering = Steering(routes_dir) if routes_dir else None
        self._file = routes_dir and StateFile(routes_dir / "orders.json", TypeAdapter(AgentConfig))
        self._config = self._file.read() if self._file else None
        self._heard_at = time.monotonic() - (self._file.age_s if self._file and self._config else 0)
        self._prober: tuple[object, Prober] | None = None
        self._meter, self._expiry = LoadMeter(), Expiry()
        self._problem: Misconfiguration | None = None
        self._interfaces: set[str] = set()
        self.detours: list[str] = []
        """While some uplink is dead, those that are not."""

    @property
    def is_probing(self) -> bool:
        return self._prober is not None

    def hear(self, reply: Reply) -> None:
        self._heard_at = time.monotonic()
        config = reply.orders
        if self._config and (update := reply.plan_update):
            config = self._config.replace(revision=update.revision, plan=update.plan)
        if config or (self._config and not reply.member):
            self._take(config)
            self.turn()
        elif self._file and self._config:
            with contextlib.suppress(OSError):
                self._file.touch()

    def turn(self) -> PathReport | None:
        """Bring probes and routes into line with the config, and say how things stand."""
        problem = None
        try:
            self._probe()
        except OSError as error:
            problem = Misconfiguration(
                "CannotProbe",
                f"its entry in spec.nodes must have its own addresses, and free ports: {error}",
            )
        probes = self._prober[1].results() if self._prober else ()
        self._expire(probes)
        routes = self._steer()

        if (
            problem := self._unknown_uplink() or routes.problem or problem
        ) and problem != self._problem:
            log.warning("Cannot do what the Fabric asks: %s", problem.message)
        self._problem, config = problem, self._config
        self.detours = _detours(config, probes) if config else []
        if not config:
            return None
        return PathReport(
            revision=config.revision,
            takes_plan_updates=True,
            generation=config.plan.generation if routes.follow_plan else None,
            flaw=problem,
            probes=probes,
            loads=self._meter.loads(config.spec.paths),
            buckets=routes.buckets,
        )

    def close(self) -> None:
        """The routes stay as they are, so that an upgrade disturbs no job."""
        if self._prober:
            self._prober[1].close()
        self._prober = None

    def _unknown_uplink(self) -> Misconfiguration | None:
        """One that was here and has gone is a fault, and no mistake."""
        if not (config := self._config):
            return None
        uplinks = {path.uplink for path in config.spec.paths}
        self._interfaces = {*interface_names(), *(self._interfaces & uplinks)}
        mistake = next(unknown_uplinks(config.spec, self._interfaces), None)
        return Misconfiguration("UnknownInterface", mistake) if mistake else None

    def _take(self, config: AgentConfig | None) -> None:
        """The file's time is that of the operator's last word."""
        self._config = config
        try:
            if self._file and config:
                self._file.write(config, age_s=time.monotonic() - self._heard_at)
            elif self._file:
                self._file.remove()
        except OSError as error:
            log.warning("The Fabric's config will not outlast this process: %s", error)

    def _expire(self, probes: tuple[ProbeResult, ...]) -> None:
        config, now = self._config, time.monotonic()
        if config and now - self._heard_at > config.spec.limits.plan_expiry_seconds:
            plan = self._expiry.remainder(config, probes, now)
            if plan != config.plan:
                log.warning("The plan has expired. Restoring the paths that are healthy.")
                # No longer the operator's, which will send its own again when it is back.
                self._take(config.replace(revision="", plan=plan.replace(generation=-1)))

    def _steer(self) -> _Routes:
        config = self._config if self._config and self._config.spec.driver is Driver.LINUX else None
        if not self._steering:
            return _Routes(config.plan.empty, problem=_NOT_ENABLED) if config else _Routes()
        followed = False
        try:
            if not config:
                self._steering.restore()
                return _Routes()
            table, followed = self._steering.follow(config), True
            check_groups(config, table)
            return _Routes(followed, traffic_to_peers(config, table))
        except RouteError as error:
            return _Routes(followed, problem=error.problem)

    def _probe(self) -> None:
        if not (config := self._config):
            self.close()
            return
        spec = config.spec
        setup = config.key, spec.probes, spec.paths, spec.by_name[config.node].addresses
        if not self._prober or self._prober[0] != setup:
            self.close()
            self._prober = setup, Prober(config)
        self._prober[1].aim(config)


def interface_names() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def _detours(config: AgentConfig, probes: tuple[ProbeResult, ...]) -> list[str]:
    dead = {result.path for result in probes if result.dead}
    alive = [path.uplink for path in config.spec.paths if path.uplink and path.name not in dead]
    return alive if dead else []
