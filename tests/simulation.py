"""A job on the pipeline model, in virtual time, under the real detector, planner and policy."""

import random
from dataclasses import replace
from datetime import timedelta
from functools import cache

from builders import NOW, link_ends, problem, step_record, training_job
from paceline.api import Remediation, TrainingJob
from paceline.api.job import JobPhase
from paceline.api.policy import StragglerPolicySpec
from paceline.engine.in_memory import InMemoryJob
from paceline.engine.job import JobEngine
from paceline.pipeline import Gaps, makespan, peak_activations, planner
from paceline.telemetry.sources.base import Host
from paceline.wire.directive import INSTRUCTIONS, Directive
from paceline.wire.records import DirectiveState, Heartbeat, Refusal, StageRecord
from paceline.wire.reports import PodReport

STEPS_TO_FORGET = 90
"""A fault that returns after so many is a new one."""

plan = cache(planner.plan)


def policy(mode="Auto", **fields):
    remedies = {"replanPipeline": {"mode": mode}}
    return StragglerPolicySpec.model_validate({"remedies": remedies, **fields})


class SimulatedJob(InMemoryJob):
    """Faults strike its last replica."""

    def __init__(self, cap=8, jitter=0.0, seed=0, replicas=1):
        super().__init__(training_job(status={"phase": "Running"}))
        self.healthy = self.timings = problem(cap=cap, delays=[0.3] * 3)
        self.own_order = self.order = plan(problem(cap=cap))
        self.delegated = ()
        self.delegated_delay_factor = 1.0
        self.unexplained_ms = 0.0
        self.directed_penalty_ms = 0.0
        self.ranks = "obey"  # or "refuse" or "ignore"
        self.cannot_replan, self.capabilities = "", INSTRUCTIONS
        self.faults_follow = False  # to other nodes

        self.healths, self.orders, self.directive = [], [], DirectiveState()
        self.now, self.step, self.step_ms = NOW, 0, 0.0
        self._recorded = b""
        self._jitter, self._random, self._replicas = jitter, random.Random(seed), replicas

    @property
    def status(self):
        return self.job.status

    @property
    def phases(self):
        return [remediation.phase for remediation in self.remediations]

    @property
    def story(self):
        return [event.reason for event in self.events]

    def condition(self, kind):
        return next(c for c in self.status.conditions if c.type == kind)

    def delay(self, link, ms, gaps_ms=()):
        self.timings = self.timings.with_link(link, ms, Gaps(*gaps_ms))

    def slow_down(self, stages, factor):
        def scaled(times):
            return tuple(ms * factor if s in stages else ms for s, ms in enumerate(times))

        kinds = "forward_ms", "backward_ms", "weight_ms"
        self.timings = replace(self.timings, **{k: scaled(getattr(self.healthy, k)) for k in kinds})

    def recover(self):
        self.timings = self.healthy

    def restart_operator(self):
        """Only what is in Kubernetes objects survives."""
        self._recorded, self.engine = self.recording(), JobEngine()
        self.job = TrainingJob.model_validate(self.job.to_manifest())
        self.remediations = [Remediation.model_validate(r.to_manifest()) for r in self.remediations]
        self.reconcile()

    def run(self, steps):
        for _ in range(steps):
            self._train_one_step()
            while self.reconcile():
                pass
        return self

    def run_until(self, condition, limit=40):
        for _ in range(limit):
            if condition():
                return self
            self.run(1)
        raise AssertionError(f"not within {limit} steps; the story was {self.story}")

    def fall_silent(self, seconds):
        self.now += timedelta(seconds=seconds)
        self.reconcile()

    def reconcile(self):
        moved = super().reconcile(self.now)
        self.healths.append(self.status.health)
        if self.status.phase == "Restarting":
            self._start_attempt()
        return moved

    def annotate(self, key, value):
        metadata = self.job.metadata
        annotations = metadata.annotations | {key: value}
        self.job = self.job.replace(metadata=metadata.replace(annotations=annotations))

    def answer(self, **fields):
        """Approves or rejects whatever is proposed."""
        self.remediations = [
            r.replace(spec=r.spec.replace(**fields)) if r.phase == "Proposed" else r
            for r in self.remediations
        ]

    def report(self, rank, **telemetry):
        host = Host(f"pod-{rank}", f"node-{rank}")
        self.engine.ingest(PodReport(pod_uid="", **telemetry), (), host, self.now)

    def recording(self):
        self._recorded += b"".join(chunk.encode() for chunk in self.engine.recorder.drain())
        return self._recorded

    def _start_attempt(self):
        if not self.faults_follow:
            self.recover()
        self.engine.reset()
        self.order, self.delegated, self.directive = self.own_order, (), DirectiveState()
        self.job = self.job.replace(status=self.status.replace(phase=JobPhase.RUNNING))
        self.published, self.step, self.stalled_s = "", 0, 0

    def _train_one_step(self):
        self._take_directive()
        stages = self.healthy.stages
        sources = [*[self.healthy] * (self._replicas - 1), self.timings]
        replicas = [self._as_run(timings, n * stages) for n, timings in enumerate(sources)]
        self.step_ms = max(makespan(each, self.order) for each in replicas) + self.unexplained_ms
        self.step_ms += self.directed_penalty_ms if self.order != self.own_order else 0
        self.now += timedelta(milliseconds=self.step_ms)
        for rank in range(stages * len(replicas)):
            stage = self._stage_record(replicas[rank // stages], rank)
            record = step_record(
                self.step,
                rank,
                world_size=stages * len(replicas),
                step_ms=self.step_ms,
                stage=None if self.cannot_replan else stage,
                cannot_replan=self.cannot_replan,
                directive=self.directive,
                capabilities=self.capabilities,
            )
            self.report(rank, records=(record,))
        self.orders.append(self.order)
        self.step += 1

    def _as_run(self, timings, first_rank):
        delays = (
            ms * (self.delegated_delay_factor if rank in self.delegated else 1)
            for rank, ms in enumerate(timings.link_delay_ms, first_rank)
        )
        return replace(
            timings,
            forward_ms=self._jittered(timings.forward_ms),
            backward_ms=self._jittered(timings.backward_ms),
            link_delay_ms=self._jittered(delays),
        )

    def _take_directive(self):
        asked = self.published and Directive.decode(self.published)
        if not asked or asked.generation <= self.directive.generation:
            return
        if self.ranks == "obey":
            self.order = asked.pipeline_order or self.own_order
            self.delegated = asked.delegated_links
            self.directive = DirectiveState(generation=asked.generation, since_step=self.step)
        elif self.ranks == "refuse" and asked.pipeline_order:
            refusal = Refusal(reason="over the cap", remediation=asked.remediation)
            self.directive = replace(self.directive, refusal=refusal)

    def _jittered(self, times):
        return tuple(ms * (1 + self._random.uniform(0, self._jitter)) for ms in times)

    def _stage_record(self, timings, rank):
        replica, stage = divmod(rank, timings.stages)
        links = zip(timings.link_delay_ms, timings.link_gap_ms, strict=True)
        ends = [(None, None), *(link_ends(*link) for link in links), (None, None)]
        return StageRecord(
            replica=replica,
            index=stage,
            stages=timings.stages,
            microbatches=timings.microbatches,
            max_activations=timings.max_activations[stage],
            peak_activations=peak_activations(self.order[stage]),
            order=self.order[stage],
            own_order=self.own_order[stage],
            forward_ms=timings.forward_ms[stage],
            backward_ms=timings.backward_ms[stage],
            weight_ms=timings.weight_ms[stage],
            wait_ms=max(0, self.step_ms - timings.microbatches * timings.microbatch_ms(stage)),
            round_trip_ms=tuple(100 + 2 * ms for ms in timings.link_delay_ms[stage : stage + 1]),
            turnaround_ms=(100,),
            receive_ms=(10_000,),
            upstream=ends[stage][1],
            downstream=ends[stage + 1][0],
            delegation="On" if rank in self.delegated else "Off",
        )


class HangingJob(SimulatedJob):
    """Its ranks send heartbeats too. In a hang, rank 2 is the one that is behind."""

    def __init__(self):
        super().__init__()
        self.answers, self.stalled_s = [None] * 4, 0
        """What each rank says of the last request for a checkpoint."""

    def hang(self, seconds):
        attempt = self.status.attempt
        for self.stalled_s in range(0, seconds, 5):
            self.now += timedelta(seconds=5)
            while self.reconcile():
                pass
            if self.status.attempt != attempt:
                break
        self.stalled_s = 0
        return self

    def reconcile(self):
        for rank, answer in enumerate(self.answers):
            facts = {"run": "0", "rank": rank, "world_size": 4, "pid": 7, "steps_done": self.step}
            news = {
                "stalled_s": self.stalled_s,
                "collectives": 9 - (rank == 2),
                "checkpoint": answer,
            }
            self.report(rank, pulses=(Heartbeat(**facts, **news),))
        return super().reconcile()
