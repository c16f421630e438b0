"""A DDP job with the hook, as its telemetry would show it, under the operator's own loop."""

from datetime import timedelta

from builders import NOW, training_job
from paceline.api import Fabric
from paceline.api.policy import RemedyName
from paceline.engine.in_memory import InMemoryJob
from paceline.remedies.base import Placement
from paceline.telemetry.sources.base import Host
from paceline.wire.directive import Directive
from paceline.wire.records import DirectiveState, Heartbeat, ReductionRecord, Refusal, StepRecord
from paceline.wire.reports import PodReport

SWITCH = {"name": "switch", "address": "10.0.0.1", "linkMbps": 100_000}
MIB = 2**20


def pods(count, link_mbps=200):
    return [{"name": f"pod-{n}", "pod": f"pod-{n}", "linkMbps": link_mbps} for n in range(count)]


class SimulatedDdp(InMemoryJob):
    def __init__(self, aggregators=(SWITCH,), ranks=4, ranks_a_node=1, collnet=False, **record):
        super().__init__(training_job({"phase": "Running"}))
        self.ranks, self.nodes, self.record = ranks, ranks // ranks_a_node, record
        self.offer(aggregators, collnet=collnet)
        self.link_mbps, self.latency_ms, self.compute_ms, self.late_ms = 200, 1, 50, 0
        self.bucket_bytes, self.ready_at = (4 * MIB,), (1,)
        self.aggregator_mbps, self.refusal, self.lost = 100_000, "", False
        self.now, self.step, self.observed = NOW, 0, False
        self._state, self._reduction = DirectiveState(), None

    def offer(self, aggregators, on=(), used_by=(), collnet=False):
        nodes = tuple(f"node-{n}" for n in range(self.nodes))
        spec = {"nodes": [{"name": f"node-{n}"} for n in range(8)], "collnet": collnet}
        states = [
            {"name": each["name"], "address": f"10.0.0.{n + 1}", "jobs": used_by}
            | ({"node": on[n]} if on else {})
            for n, each in enumerate(aggregators)
        ]
        fabric = {"spec": spec | {"aggregators": aggregators}, "status": {"aggregators": states}}
        fabric = Fabric.model_validate({"metadata": {"name": "lab"}, **fabric})
        self.placement = Placement(fabric, "team/llama", nodes)

    @property
    def mode(self):
        return self._reduction.mode if self._reduction else "ring"

    @property
    def reason(self):
        named = (r for r in self.job.status.remedies if r.name is RemedyName.IN_NETWORK_REDUCTION)
        return next(named).reason

    @property
    def endings(self):
        return [(r.phase, r.status.reason) for r in self.remediations if r.status]

    def run(self, steps):
        for _ in range(steps):
            self._hear_directive()
            self._train()
            while self.reconcile(self.now):
                pass
        return self

    def _hear_directive(self):
        directive = self.published and Directive.decode(self.published)
        if not directive or directive.generation <= self._state.generation:
            return
        if self.refusal:
            refusal = Refusal(reason=self.refusal, remediation=directive.remediation)
            self._state = DirectiveState(refusal=refusal)
        else:
            self._state = DirectiveState(generation=directive.generation, since_step=self.step)
            self._reduction, self.lost = directive.reduction, False

    def _train(self):
        since = self.step - self._state.since_step
        trial = bool(self._reduction and self._reduction.tries_ring(since))
        on_ring = self.mode == "ring" or trial or self.lost
        mbps = self.link_mbps * self.ranks / (2 * self.ranks - 2)
        mbps = mbps if on_ring else min(self.link_mbps, self.aggregator_mbps)
        ready = [self.compute_ms * share + self.late_ms for share in self.ready_at]
        done = [0]
        for at, size in zip(ready, self.bucket_bytes, strict=True):
            done.append(max(done[-1], at) + self.latency_ms + size * 8e-3 / mbps)

        self.now += timedelta(milliseconds=done[-1])
        for rank in range(self.ranks):
            fields = {"nodes": self.nodes, "bits": 32, "values": sum(self.bucket_bytes) // 4}
            reduction = ReductionRecord(
                mode=self.mode,
                trial=trial,
                lost=self.lost,
                latency_ms=self.latency_ms,
                buckets=len(ready),
                bucket_bytes=self.bucket_bytes,
                ready_ms=tuple(at - self.late_ms * (rank != 1) for at in ready),
                done_ms=tuple(done[1:]),
                **fields | self.record,
            )
            facts = {"run": "0.0", "rank": rank, "world_size": self.ranks, "step": self.step}
            record = StepRecord(
                step_ms=done[-1], reduction=reduction, directive=self._state, **facts
            )
            timed = {
                "step_ms": done[-1],
                "sync_ms": done[-1] - ready[-1],
                "steps_done": self.step + 1,
            }
            heartbeat = Heartbeat(run="0.0", rank=rank, world_size=self.ranks, pid=7, **timed)
            report = PodReport(pod_uid="", records=(record,), pulses=(heartbeat,) * self.observed)
            self.engine.ingest(report, (), Host(f"pod-{rank}", f"node-{rank}"), self.now)
        self.step += 1
