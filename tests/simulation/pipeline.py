"""A pipeline of four stages, whose steps take what the planner's own model says."""

import random
from dataclasses import replace
from functools import cache

from builders import link_ends, problem
from paceline.api.policy import StragglerPolicySpec
from paceline.pipeline import Gaps, makespan, peak_activations, planner
from paceline.wire.links import Link
from paceline.wire.records import TRANSFERS, CollectivesRecord, StageRecord, Wait
from paceline.wire.ring_order import ring_links, ring_order
from simulation.job import RankStep, SimulatedJob

STAGES = 4

plan = cache(planner.plan)


def policy(mode="Auto", **fields):
    remedies = {"replanPipeline": {"mode": mode}}
    return StragglerPolicySpec.model_validate({"remedies": remedies, **fields})


class PipelineJob(SimulatedJob):
    """Faults strike its last replica."""

    def __init__(self, cap=8, jitter=0.0, seed=0, replicas=1):
        super().__init__(STAGES * replicas)
        self.healthy = self.timings = problem(cap=cap, delays=[0.3] * (STAGES - 1))
        self.own_order = self.order = plan(problem(cap=cap))
        self.delegated = ()
        self.delegated_delay_factor = 1.0
        self.unexplained_ms = 0.0
        """Of each step, which passes on every rank outside the pipeline."""
        self.directed_penalty_ms = 0.0
        self.cannot_replan = ""
        self.order_dependence = ""
        """A reason not to re-plan that a pipeline finds as it runs, and reports with its stage."""
        self.collectives = CollectivesRecord() if replicas > 1 else None
        """What each rank says of its stage's data-parallel group."""

        self.gradient_bytes, self.link_mbps, self.slow_links = 0, 1000, {}
        """What each stage's ring sends in a step, the usual rate, and others by pairs of ranks."""

        self.orders = []
        self._probed_links = [()] * self.world_size
        self._jitter, self._random, self._replicas = jitter, random.Random(seed), replicas

    def delay(self, link, ms, gaps_ms=()):
        self.timings = self.timings.with_link(link, ms, Gaps(*gaps_ms))

    def slow_down(self, stages, factor):
        def scaled(times):
            return tuple(ms * factor if s in stages else ms for s, ms in enumerate(times))

        kinds = "forward_ms", "backward_ms", "weight_ms"
        self.timings = replace(self.timings, **{k: scaled(getattr(self.healthy, k)) for k in kinds})

    def recover(self):
        self.timings, self.slow_links = self.healthy, {}

    def _switch_to(self, directive):
        self.order = directive.pipeline_order or self.own_order
        self.delegated = directive.delegated_links
        if not self.collectives:
            return
        self.collectives = replace(
            self.collectives,
            was_aided=self.collectives.was_aided or bool(directive.remediation),
            avoided_links=directive.avoided_links,
            probe=directive.probe.time if directive.probe else self.collectives.probe,
        )
        if directive.probe:
            self._probed_links = list(map(self._probe, range(self.world_size)))

    def _ring(self, stage, avoided=()):
        """The pairs of ranks that the stage's data-parallel ring joins, with their rates."""
        order = ring_order(range(stage, self.world_size, STAGES), avoided)
        pairs = (frozenset((order[a], order[b])) for a, b in ring_links(self._replicas))
        return {pair: self.slow_links.get(pair, self.link_mbps) for pair in pairs}

    def _probe(self, rank):
        stage, facts = rank % STAGES, (self._replicas, self.gradient_bytes)
        return tuple(
            Link(sum(pair) - rank, *facts, mbps, mbps, True, False, f"stage {stage}")
            for pair, mbps in self._ring(stage).items()
            if rank in pair
        )

    def _sync_ms(self, stage):
        if not self.gradient_bytes:
            return 0
        rates = self._ring(stage, self.collectives.avoided_links).values()
        return self.gradient_bytes * 8e-3 / min(rates)

    def _run_step(self):
        sources = [*[self.healthy] * (self._replicas - 1), self.timings]
        replicas = [self._as_run(timings, n * STAGES) for n, timings in enumerate(sources)]
        penalty_ms = self.directed_penalty_ms if self.order != self.own_order else 0
        spans_ms = [makespan(timings, self.order) + penalty_ms for timings in replicas]
        self.step_ms = max(spans_ms) + max(map(self._sync_ms, range(STAGES))) + self.unexplained_ms
        self.orders.append(self.order)
        return [
            self._rank_step(replica, stage, timings, spans_ms)
            for replica, timings in enumerate(replicas)
            for stage in range(STAGES)
        ]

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

    def _jittered(self, times):
        return tuple(ms * (1 + self._random.uniform(0, self._jitter)) for ms in times)

    def _rank_step(self, replica, stage, timings, spans_ms):
        wait_ms = max(0, spans_ms[replica] - timings.microbatches * timings.microbatch_ms(stage))
        # A stage whose ring is quick waits for the others at the start of the next step.
        ms = wait_ms + max(map(self._sync_ms, range(STAGES))) - self._sync_ms(stage)
        waits = [Wait(f"pipeline {replica}", TRANSFERS, stage, STAGES, ms, ms / 4)]
        links = self._probed_links[replica * STAGES + stage]
        if self._replicas > 1:
            ms = max(spans_ms) - spans_ms[replica] + 1 + self._sync_ms(stage)
            waits.append(Wait(f"stage {stage}", "all_reduce", replica, self._replicas, ms, ms))
        record = self._stage_record(replica, stage, timings, wait_ms)
        parts = {
            "stage": None if self.cannot_replan else record,
            "cannot_replan": self.cannot_replan or self.order_dependence,
            "collectives": self.collectives and replace(self.collectives, links=links),
        }
        return RankStep(tuple(waits), parts)

    def _stage_record(self, replica, stage, timings, wait_ms):
        def ends_of(link):
            if not 0 <= link < STAGES - 1:
                return None, None
            return link_ends(timings.link_delay_ms[link], timings.link_gap_ms[link])

        return StageRecord(
            replica=replica,
            index=stage,
            stages=STAGES,
            microbatches=timings.microbatches,
            max_activations=timings.max_activations[stage],
            peak_activations=peak_activations(self.order[stage]),
            order=self.order[stage],
            own_order=self.own_order[stage],
            forward_ms=timings.forward_ms[stage],
            backward_ms=timings.backward_ms[stage],
            weight_ms=timings.weight_ms[stage],
            wait_ms=wait_ms,
            upstream=ends_of(stage - 1)[1],
            downstream=ends_of(stage)[0],
            delegation="On" if replica * STAGES + stage in self.delegated else "Off",
        )
