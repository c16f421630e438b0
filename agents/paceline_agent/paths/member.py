"""This node as a member of a Fabric: it follows its orders, with or without an operator."""

import contextlib
import logging
import time
from pathlib import Path

from pydantic import TypeAdapter

from paceline.api.fabric import Driver
from paceline.api.orders import Orders, Reply
from paceline.wire.paths import BusyBucket, Flaw, PathReport, ProbeResult
from paceline_agent.nics.interfaces import addresses_of
from paceline_agent.paths.expiry import Expiry
from paceline_agent.paths.loads import LoadMeter
from paceline_agent.paths.nexthops import RouteError
from paceline_agent.paths.prober import Prober
from paceline_agent.paths.state import StateFile
from paceline_agent.paths.steering import Steering

log = logging.getLogger(__name__)

_NOT_ENABLED = Flaw("DriverDisabled", "the chart's drivers.linux.enabled is not set")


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
        """While some uplink is dead, the addresses of those that are not."""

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
        flaw, generation, buckets = None, None, tuple[BusyBucket, ...]()
        try:
            self._probe()
        except OSError as error:
            flaw = Flaw("CannotProbe", f"its addresses and probe ports must be its own: {error}")
        probes = self._prober[1].results() if self._prober else ()

        orders = self._orders
        self.detours = _detours(orders, probes) if orders else []
        if orders and time.monotonic() - self._heard_at > orders.spec.limits.plan_expiry_seconds:
            plan = self._expiry.remainder(orders, probes, time.monotonic())
            if plan != orders.plan:
                log.warning("The plan has expired. Restoring the paths that are healthy.")
                self._take(orders := orders.replace(revision="", plan=plan.replace(generation=-1)))
        try:
            if orders and orders.spec.driver is Driver.LINUX:
                self._steer(orders)
                generation = orders.plan.generation
                buckets = self._steering.check(orders) if self._steering else ()
                flaw = flaw or (None if self._steering else _NOT_ENABLED)
            elif self._steering:
                self._steering.restore()
        except RouteError as error:
            flaw = error.flaw

        if flaw and flaw != self._flaw:
            log.warning("Cannot do what the Fabric asks: %s", flaw.message)
        self._flaw = flaw
        if not orders:
            return None
        return PathReport(
            revision=orders.revision,
            generation=generation,
            flaw=flaw,
            probes=probes,
            loads=self._meter.loads(orders.spec.paths),
            buckets=buckets,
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

    def _steer(self, orders: Orders) -> None:
        if self._steering:
            self._steering.follow(orders)
        elif not orders.plan.empty:
            raise RouteError(_NOT_ENABLED.reason, _NOT_ENABLED.message)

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
    alive = {path.uplink for path in orders.spec.paths if path.name not in dead}
    return addresses_of(alive) if dead else []
