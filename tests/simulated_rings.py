"""A data-parallel job that answers probes and takes routes, under the operator's own loop."""

from datetime import timedelta

from builders import NOW, training_job
from paceline.engine.in_memory import InMemoryJob
from paceline.telemetry.sources.base import Host
from paceline.wire.directive import INSTRUCTIONS, Directive
from paceline.wire.records import (
    CollectivesRecord,
    DirectiveState,
    Heartbeat,
    Link,
    StepRecord,
    Wait,
)
from paceline.wire.reports import PodReport
from paceline.wire.ring_order import ring_order

STEP_BYTES, COMPUTE_MS, FULL_MBPS, PYTHONS_MBPS = 6 * 2**20, 50, 200, 8000


class SimulatedRing(InMemoryJob):
    def __init__(self, nodes=4, mbps=FULL_MBPS):
        super().__init__(training_job({"phase": "Running"}, nodes=nodes))
        self.nodes, self.mbps, self.now, self.step = nodes, mbps, NOW, 0
        self.slow_links, self.slow_path_mbps = {}, None
        """By pairs of nodes; and on one path of four, which the job's own connections take."""
        self.short_of_cpu, self.idle_direction, self.probes = None, None, 0
        self._state, self.record = DirectiveState(), CollectivesRecord()

    @property
    def endings(self):
        return [(r.spec.remedy, r.phase, r.reason) for r in self.remediations]

    @property
    def findings(self):
        return [(f.extent, f.nodes) for f in self.job.status.findings]

    def reason(self, remedy):
        return self.job.status.availability(remedy).reason

    def run(self, steps):
        for _ in range(steps):
            self._hear_directive()
            self._train()
            while self.reconcile(self.now):
                pass
        return self

    def run_for(self, seconds):
        until = self.now + timedelta(seconds=seconds)
        while self.now < until:
            self.run(1)
        return self

    def _own_mbps(self, a, b):
        return min(self.slow_links.get(frozenset((a, b)), self.mbps), self.slow_path_mbps or 1e9)

    def _sprayed_mbps(self, a, b):
        return min(self.slow_links.get(frozenset((a, b)), self.mbps), PYTHONS_MBPS)

    def _hear_directive(self):
        directive = self.published and Directive.decode(self.published)
        if not directive or directive.generation <= self._state.generation:
            return
        self._state = DirectiveState(
            generation=directive.generation, since_step=self.step, remediation=directive.remediation
        )
        probe = directive.probe.time if directive.probe else self.record.probe
        if probe != self.record.probe:
            self.probes += 1
            self._links = [self._probed(rank) for rank in range(self.nodes)]
        self.record = CollectivesRecord(
            was_aided=self.record.was_aided or bool(directive.remediation),
            multipath=directive.multipath,
            avoided_links=directive.avoided_links,
            probe=probe,
        )

    def _probed(self, rank):
        def link(peer):
            starved = self.short_of_cpu in (rank, peer) or self.idle_direction == (rank, peer)
            mbps = self._sprayed_mbps(rank, peer) / (10 if starved else 1)
            troubled = bool(self.slow_path_mbps)
            return Link(peer, self.nodes, STEP_BYTES, mbps, mbps, not starved, troubled)

        return tuple(map(link, {(rank - 1) % self.nodes, (rank + 1) % self.nodes}))

    def _train(self):
        order = ring_order(range(self.nodes), self.record.avoided_links)
        rate = self._sprayed_mbps if self.record.multipath else self._own_mbps
        wait_ms = STEP_BYTES * 8e-3 / min(map(rate, order, [*order[1:], order[0]]))
        step_ms = COMPUTE_MS + wait_ms
        self.now += timedelta(milliseconds=step_ms)
        for rank in range(self.nodes):
            place = {"run": "0.0", "rank": rank, "world_size": self.nodes, "step_ms": step_ms}
            links = self._links[rank] if self.probes else ()
            record = StepRecord(
                step=self.step,
                directive=self._state,
                capabilities=INSTRUCTIONS,
                collectives=CollectivesRecord(**vars(self.record) | {"links": links}),
                **place,
            )
            waits = (Wait("world", "gradient all_reduce", rank, self.nodes, wait_ms, wait_ms),)
            heartbeat = Heartbeat(pid=7, steps_done=self.step + 1, waits=waits, **place)
            report = PodReport(pod_uid="", records=(record,), pulses=(heartbeat,))
            self.engine.ingest(report, (), Host(f"pod-{rank}", f"node-{rank}"), self.now)
        self.step += 1
