"""When samples are moved, and when they go back."""

from collections import Counter
from datetime import timedelta

import pytest

from builders import NOW, training_job
from paceline.api.policy import RemedyName, StragglerPolicySpec
from paceline.engine.in_memory import InMemoryJob
from paceline.telemetry.sources.base import Host
from paceline.wire.batch_plan import plan_batch
from paceline.wire.directive import INSTRUCTIONS, Directive
from paceline.wire.records import BatchRecord, DirectiveState, Heartbeat, StepRecord
from paceline.wire.reports import PodReport

RANKS, SAMPLE_MS = 4, 10


class AccumulatingJob(InMemoryJob):
    """DDP under balanced(), as its telemetry would show it."""

    def __init__(self, sizes=(8,) * 8, consents=True, restart_cost="1h"):
        super().__init__(training_job({"phase": "Running"}))
        self.policy = StragglerPolicySpec(remedies={"evacuate": {"restartCost": restart_cost}})
        self.cluster_state = self.cluster_state.replace(spare_nodes=1)
        self.sizes, self.consents, self.slowness, self.loading_ms = sizes, consents, {}, {}
        self.now, self.step, self.slow_ranks, self._state = NOW, 0, (), DirectiveState()
        self.run(30)

    @property
    def named(self):
        return [finding.ranks for finding in self.job.status.findings]

    @property
    def why_not(self):
        return self.job.status.availability(RemedyName.REBALANCE_BATCH).reason

    def run(self, steps):
        for _ in range(steps):
            asked = self.published and Directive.decode(self.published)
            if asked and asked.generation > self._state.generation:
                self.slow_ranks = asked.slow_ranks
                self._state = DirectiveState(
                    generation=asked.generation, since_step=self.step, remediation=asked.remediation
                )
            self._train()
            while self.reconcile(self.now):
                pass
        return self

    def _train(self):
        pieces = [
            tuple(
                (size, count, count * size * SAMPLE_MS * self.slowness.get(rank, 1))
                for size, count in Counter(piece.size for piece in own).items()
            )
            for rank, own in enumerate(plan_batch((self.sizes,) * RANKS, self.slow_ranks, False))
        ]
        own_ms = [
            sum(p[2] for p in own) + self.loading_ms.get(r, 0) for r, own in enumerate(pieces)
        ]
        self.step_ms = max(own_ms) + 2
        self.now += timedelta(milliseconds=self.step_ms)
        for rank in range(RANKS):
            facts = {"run": "0.0", "rank": rank, "world_size": RANKS, "step_ms": self.step_ms}
            batch = BatchRecord(
                sizes=self.sizes,
                lockstep=False,
                slow_ranks=len(self.slow_ranks),
                pieces=pieces[rank],
            )
            record = StepRecord(
                step=self.step,
                batch=batch,
                directive=self._state,
                capabilities=INSTRUCTIONS,
                **facts,
            )
            waited_ms = self.step_ms - own_ms[rank]
            heartbeat = Heartbeat(pid=7, steps_done=self.step + 1, sync_ms=waited_ms, **facts)
            report = PodReport(pod_uid="", records=(record,) * self.consents, pulses=(heartbeat,))
            self.engine.ingest(report, (), Host(f"pod-{rank}", f"node-{rank}"), self.now)
        self.step += 1


def slowed(factor=2, steps=20, **how):
    job = AccumulatingJob(**how)
    job.slowness = {1: factor}
    return job.run(steps)


def test_the_slow_rank_stays_named_while_its_samples_are_moved():
    job = slowed(steps=150)

    (remediation,) = job.remediations
    assert (remediation.phase, job.slow_ranks) == ("Active", ((1, 2.0),))
    assert (job.job.status.health, job.named) == ("Mitigated", [(1,)])
    assert job.step_ms == pytest.approx(remediation.spec.proposal.predicted_step_ms, rel=0.05)
    assert not job.job.status.past_findings


def test_shares_follow_a_fault_that_changes_and_return_when_it_ends():
    job = slowed()
    job.slowness = {1: 4}
    assert job.run(40).slow_ranks == ((1, 4.0),)

    job.slowness = {}
    job.run(30)
    assert (job.slow_ranks, job.named, job.job.status.health) == ((), [], "Healthy")


def test_a_rank_that_has_taken_on_samples_is_named_only_if_it_is_slow():
    job = slowed()
    job.slowness = {1: 2, 3: 3}

    assert job.run(60).slow_ranks == ((1, 2.0), (3, 3.0))
    assert sorted(job.named) == [(1,), (3,)]


def test_it_declines_when_too_little_can_be_won():
    job = slowed(sizes=(1,))

    assert (job.named, job.remediations) == ([(1,)], [])
    assert "that takes more samples a step" in job.why_not


def test_it_declines_a_slow_data_loader():
    job = AccumulatingJob()
    job.loading_ms = {2: 400}

    assert (job.run(20).named, job.remediations) == ([(2,)], [])
    assert "as in loading data" in job.why_not


def test_a_job_that_has_not_consented_is_told_how_to():
    job = slowed(consents=False)

    assert not job.remediations
    assert "With balanced() in its script" in job.job.status.next_step
    assert job.job.status.next_step.endswith("paceline evacuate llama -n team --node node-1")


def test_a_restart_is_weighed_against_what_is_still_being_lost():
    def steps_until_proposed(job):
        while not any(r.spec.remedy == "Evacuate" for r in job.run(1).remediations):
            assert job.step < 600
        return job.now - job.job.status.findings[0].began

    unaided = steps_until_proposed(slowed(steps=0, restart_cost="20s", consents=False))
    job = slowed(steps=0, restart_cost="20s")

    assert steps_until_proposed(job) > 3 * unaided
    assert [r.phase for r in job.remediations] == ["Active", "Proposed"]


def test_the_forecast_of_a_restart_starts_from_the_rebalanced_step():
    job = slowed(restart_cost="1s", steps=40)

    assert job.remediations[-1].spec.proposal.predicted_step_ms == pytest.approx(642, abs=5)
