"""A fabric in virtual time, under the real detector, strategies and policy."""

import random
from dataclasses import dataclass, replace
from datetime import timedelta

from builders import NOW
from paceline.api import Fabric
from paceline.api.paths import PathPlan, covers
from paceline.fabric.decision import FabricInputs, decide
from paceline.fabric.health import fabric_events
from paceline.fabric.probe_history import ProbeHistory
from paceline.fabric.strategies import STRATEGIES
from paceline.fabric.tenants import Tenant, probe_peers
from paceline.wire.paths import BusyBucket, PathReport, ProbeResult, UplinkLoad

PATHS = "a", "b", "c", "d"


def fabric(nodes=4, **spec):
    spec = {
        "driver": "linux",
        "paths": [{"name": name, "uplink": f"up-{name}"} for name in PATHS],
        "nodes": [
            {"name": f"n{n}", "addresses": [f"10.0.{n // 200}.{n % 200 + 1}"], "group": 100 + n}
            for n in range(nodes)
        ],
    } | spec
    return Fabric.model_validate({"metadata": {"name": "lab", "uid": "uid"}, "spec": spec})


@dataclass(frozen=True)
class Wire:
    mbps: float = 200
    rtt_ms: float = 0.1
    loss: float = 0
    marks: float = 0


def probe_result(peer, path, wire, dice):
    def count(share):
        return sum(dice.random() < share for _ in range(30)) if share else 0

    if wire.loss == 1:
        return ProbeResult(peer=peer, path=path, sent=30, lost=30, dead=True)
    return ProbeResult(
        peer=peer,
        path=path,
        sent=30,
        lost=count(wire.loss),
        marked=count(wire.marks),
        least_rtt_ms=wire.rtt_ms,
        rtt_ms=wire.rtt_ms * dice.uniform(1, 1.5),
        trains_mbps=tuple(wire.mbps * dice.uniform(0.9, 1.1) for _ in range(3)),
        held_back=True,
    )


class SimulatedFabric:
    def __init__(self, nodes=4, seed=0, **spec):
        self.fabric, self.now, self.events = fabric(nodes, **spec), NOW, []
        self.tenants = [Tenant("team/job", tuple(self.fabric.spec.by_name))]
        self.flows = []  # sender, receiver, position of its hash, usual path
        self.silent, self.problem, self.released = set(), None, False
        self.obeys, self.routes, self.plans = True, PathPlan(), []
        self.pins_help = True
        self._troubles, self._probes, self._dice = {}, ProbeHistory(), random.Random(seed)

    @property
    def status(self):
        return self.fabric.status

    @property
    def faults(self):
        return [(fault.path, fault.nodes, fault.trouble) for fault in self.status.faults]

    @property
    def cuts(self):
        return {(cut.path, *cut.nodes): cut.weight for cut in self.routes.cuts}

    def reason(self, kind):
        return self.status.condition(kind).reason

    def spoil(self, paths, *nodes, **wire):
        self._troubles |= {(path, nodes): wire for path in paths}
        return self

    def recover(self):
        self._troubles = {}
        return self

    def restart_operator(self):
        self._probes, self.fabric = ProbeHistory(), Fabric.model_validate(self.fabric.to_manifest())

    def run(self, seconds):
        for _ in range(seconds):
            self.now += timedelta(seconds=1)
            for node, peers in probe_peers(self.fabric.spec, self.tenants).items():
                if node not in self.silent:
                    self._probes.add(node, self.report(node, peers), self.now)
            self._decide()
        return self

    def seconds_until(self, condition, limit=300):
        for seconds in range(limit):
            if condition():
                return seconds
            self.run(1)
        raise AssertionError(f"not within {limit} s: {self.status}")

    def report(self, node, peers):
        flows = [
            (a, b, position, self._path_of(a, b, position, p)) for a, b, position, p in self.flows
        ]

        def load(end, path):
            return sum(
                self._rate(flow, flows) for flow in flows if (flow[end], flow[3]) == (node, path)
            )

        return PathReport(
            revision="",
            probes=tuple(
                probe_result(peer, path, self._wire(path, node, peer), self._dice)
                for peer in peers
                for path in PATHS
            ),
            loads=tuple(
                UplinkLoad(path=path, sent_mbps=load(0, path), received_mbps=load(1, path))
                for path in PATHS
            ),
            buckets=tuple(
                BusyBucket(peer=b, path=path, position=position)
                for a, b, position, path in flows
                if a == node
            ),
        )

    def _wire(self, path, *pair):
        wire = Wire(loss=float(bool(self.silent & set(pair))))
        for (spoilt, scope), changes in self._troubles.items():
            wire = replace(wire, **changes) if spoilt == path and covers(scope, pair) else wire
        return wire

    def _path_of(self, sender, receiver, position, usual):
        for pin in self.routes.pins:
            if (pin.node, pin.peer) == (sender, receiver):
                position *= sum(pin.weights)
                for path, weight in zip(pin.paths, pin.weights, strict=True):
                    if (position := position - weight) < 0:
                        return path
        return usual

    def _rate(self, flow, flows):
        sharing = (sum((f[end], f[3]) == (flow[end], flow[3]) for f in flows) for end in (0, 1))
        return 200 / max(sharing) if self.pins_help else 70

    def _decide(self):
        old, spec = self.status, self.fabric.spec
        self.routes = old.plan if self.obeys else self.routes
        inputs = FabricInputs(
            evidence=self._probes.survey(spec, STRATEGIES[spec.strategy].minds_marks, self.now),
            tenants=self.tenants,
            in_force=(self.routes.cuts, self.routes.pins) == (old.plan.cuts, old.plan.pins),
            trying_since=old.plan.since or NOW,
            problem=self.problem,
            released=self.released,
            now=self.now,
        )
        self.decision = decide(self.fabric, inputs)
        self.fabric = self.fabric.replace(status=self.decision.status)
        self.events += fabric_events(old, self.status)
        if self.status.plan != old.plan:
            self.plans.append(self.status.plan)
