"""This node as a member of a Fabric: it follows its orders, with or without an operator."""

import contextlib
import logging
import time
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from paceline.api.fabric import Driver, StrategyName
from paceline.api.orders import Orders, Reply
from paceline.wire.paths import BusyBucket, Flaw, PathReport, ProbeResult
from paceline_agent.paths.expiry import Expiry
from paceline_agent.paths.loads import LoadMeter
from paceline_agent.paths.nexthops import RouteError
from paceline_agent.paths.prober import Prober
from paceline_agent.paths.state import StateFile
from paceline_agent.paths.steering import Steering, check_groups, traffic_to_peers

log = logging.getLogger(__name__)

_NOT_ENABLED = Flaw("DriverDisabled", "the chart's drivers.linux.enabled is not set")


class _Routes(NamedTuple):
    follow_plan: bool = False
    buckets: tuple[BusyBucket, ...] = ()
    flaw: Flaw | None = None


class Member:
    def __init__(self, routes_dir: Path | None) -> None:
        """With no folder in which to keep the original routes, it changes none."""
        self._steering = Steering(routes_dir) if routes_dir else None
        self._file = routes_dir and StateFile(routes_dir / "orders.json", TypeAdapter(Orders))
        self._orders = self._file.read() if self._file else None
        self._heard_at = time.monotonic() - (self._file.age_s if self._file and self._orders else 0)
        self._prober: tuple[object, Prober] | None = None
        self._meter, self._expiry = LoadMeter(), Expiry()
        self._flaw: Flaw | None = None
        self.detours: list[str] = []
        """While some uplink is dead, those that are not."""

    @property
    def is_probing(self) -> bool:
        return self._prober is not None

    def hear(self, reply: Reply) -> None:
        self._heard_at = time.monotonic()
        if reply.orders or (self._orders and not reply.member):
            self._take(reply.orders)
            self.turn()
        elif self._file and self._orders:
            with contextlib.suppress(OSError):
                self._file.touch()

    def turn(self) -> PathReport | None:
        """Bring probes and routes into line with the orders, and say how things stand."""
        flaw = None
        try:
            self._probe()
        except OSError as error:
            flaw = Flaw("CannotProbe", f"its addresses and probe ports must be its own: {error}")
        probes = self._prober[1].results() if self._prober else ()
        self._expire(probes)
        routes = self._steer()

        if (flaw := routes.flaw or flaw) and flaw != self._flaw:
            log.warning("Cannot do what the Fabric asks: %s", flaw.message)
        self._flaw, orders = flaw, self._orders
        self.detours = _detours(orders, probes) if orders else []
        if not orders:
            return None
        return PathReport(
            revision=orders.revision,
            generation=orders.plan.generation if routes.follow_plan else None,
            flaw=flaw,
            probes=probes,
            loads=self._meter.loads(orders.spec.paths),
            buckets=routes.buckets,
        )

    def close(self) -> None:
        """The routes stay as they are, so that an upgrade disturbs no job."""
        if self._prober:
            self._prober[1].close()
        self._prober = None

    def _take(self, orders: Orders | None) -> None:
        """The file's time is that of the operator's last word."""
        self._orders = orders
        try:
            if self._file and orders:
                self._file.write(orders, age_s=time.monotonic() - self._heard_at)
            elif self._file:
                self._file.remove()
        except OSError as error:
            log.warning("The Fabric's orders will not outlast this process: %s", error)

    def _expire(self, probes: tuple[ProbeResult, ...]) -> None:
        orders, now = self._orders, time.monotonic()
        if orders and now - self._heard_at > orders.spec.limits.plan_expiry_seconds:
            plan = self._expiry.remainder(orders, probes, now)
            if plan != orders.plan:
                log.warning("The plan has expired. Restoring the paths that are healthy.")
                # No longer the operator's, which will send its own again when it is back.
                self._take(orders.replace(revision="", plan=plan.replace(generation=-1)))

    def _steer(self) -> _Routes:
        orders = self._orders if self._orders and self._orders.spec.driver is Driver.LINUX else None
        if not self._steering:
            return _Routes(orders.plan.empty, flaw=_NOT_ENABLED) if orders else _Routes()
        followed = False
        try:
            if not orders:
                self._steering.restore()
                return _Routes()
            table, followed = self._steering.follow(orders), True
            check_groups(orders, table)
            parts_flows = orders.spec.strategy is StrategyName.FLOW
            return _Routes(followed, traffic_to_peers(orders, table) if parts_flows else ())
        except RouteError as error:
            return _Routes(followed, flaw=error.flaw)

    def _probe(self) -> None:
        if not (orders := self._orders):
            self.close()
            return
        spec = orders.spec
        setup = orders.key, spec.probes, spec.paths, spec.by_name[orders.node].addresses
        if not self._prober or self._prober[0] != setup:
            self.close()
            self._prober = setup, Prober(orders)
        self._prober[1].aim(orders)


def _detours(orders: Orders, probes: tuple[ProbeResult, ...]) -> list[str]:
    dead = {result.path for result in probes if result.dead}
    alive = [path.uplink for path in orders.spec.paths if path.uplink and path.name not in dead]
    return alive if dead else []
