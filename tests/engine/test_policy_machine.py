"""Faults, hangs, orders, useless remedies and operator crashes in any order, under the engine."""

import io
from collections import Counter
from datetime import timedelta

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from paceline.api.account import Reading
from paceline.api.job import PAUSED_ANNOTATION, REVERT_ANNOTATION
from paceline.api.policy import StragglerPolicySpec
from paceline.engine.replay import play
from paceline.pipeline import makespan
from paceline.policy.lifecycle import TRIAL_LIMITS
from paceline.recording import entries
from paceline.remedies.base import LASTING_STEPS
from simulation import PipelineJob

BUDGETS = {"ReplanPipeline": 2, "Evacuate": 1}
PERIOD, COOLDOWN = timedelta(minutes=2), timedelta(seconds=5)
SLOWEST_STEP = timedelta(seconds=5)
BRAKES = "job paused", "all paused", "breaker", "guard firing", "guard unknown"
MODES = st.sampled_from(["Auto", "Auto", "Auto", "Approve", "Observe", "Off"])
STEPS = st.integers(1, 10)


class WatchedClosely(PipelineJob):
    """It keeps its own books, and checks them at every pass."""

    def __init__(self):
        super().__init__()
        self.brake, self.crash_at_next_write = None, False
        self.starts, self.since_change = {}, Counter()
        self.steps_lost_to_plan = 0

    def _train_one_step(self):
        super()._train_one_step()
        losing = self.step_ms > makespan(self.timings, self.own_order) + 500
        active = any(r.phase == "Active" and r.spec.proposal.pipeline for r in self.remediations)
        self.steps_lost_to_plan = self.steps_lost_to_plan + 1 if losing and active else 0
        assert self.steps_lost_to_plan <= LASTING_STEPS + 2, "it stays Active while it loses"

    def reconcile(self):
        before, published = self.remediations, self.published
        moved = super().reconcile()
        if moved and self.crash_at_next_write and self.published == published:
            # The job's status was stored, and its Remediations were not.
            self.remediations, self.crash_at_next_write = before, False
            self.restart_operator()
            return True
        for remediation in self.remediations:
            if remediation.phase.in_force and remediation.metadata.name not in self.starts:
                self._check_start(remediation)
            if remediation.phase.on_trial and remediation in before:
                least, steps = TRIAL_LIMITS[remediation.phase]
                limit = max(least, steps * SLOWEST_STEP)
                assert remediation.time_in_phase(self.now) <= limit, "it is past its deadline"
        assert sum(r.phase.on_trial for r in self.remediations) <= 1
        assert self.published == published or moved or not self.published
        return moved

    def _check_start(self, remediation):
        remedy = remediation.spec.remedy
        mode = self.policy.remedies.mode(remedy)
        assert self.brake is None
        assert mode == "Auto" or (mode == "Approve" and remediation.spec.approved)

        earlier = [at for name, at in self.starts.values() if name == remedy]
        assert sum(self.now - at < PERIOD for at in earlier) < BUDGETS[remedy]
        assert all(self.now - at >= COOLDOWN for at in earlier)
        self.starts[remediation.metadata.name] = remedy, self.now

        # One may have been proposed for the world as it was, and an attempt begins with no remedy.
        self.since_change[remedy, self.status.attempt] += 1
        assert self.since_change[remedy, self.status.attempt] <= 2, "it flaps"


class PolicyMachine(RuleBasedStateMachine):
    @initialize(useless=st.booleans(), faults_follow=st.booleans(), spare_nodes=st.integers(0, 2))
    def start(self, useless, faults_follow, spare_nodes):
        self.job = job = WatchedClosely()
        job.directed_penalty_ms, job.faults_follow = 2000 * useless, faults_follow
        job.cluster_state = job.cluster_state.replace(spare_nodes=spare_nodes)
        self.set_brake(None, 0)
        self.edit_policy("Auto", "Auto", 14)
        self.slow_link(2, 60, 1)

    def changed(self, steps):
        self.job.since_change.clear()
        self.job.run(steps)

    @rule(link=st.integers(0, 2), ms=st.sampled_from([40, 60, 100]), steps=STEPS)
    def slow_link(self, link, ms, steps):
        self.job.delay(link, ms)
        self.changed(steps)

    @rule(stage=st.integers(0, 3), steps=STEPS)
    def slow_stage(self, stage, steps):
        self.job.slow_down([stage], 1.6)
        self.changed(steps)

    @rule(steps=STEPS)
    def recover(self, steps):
        self.job.recover()
        self.changed(steps)

    @rule(steps=st.integers(5, 25))
    def train(self, steps):
        self.job.run(steps)

    @rule(seconds=st.sampled_from([15, 130, 400]))
    def lose_telemetry(self, seconds):
        self.job.fall_silent(seconds)

    @rule(seconds=st.sampled_from([20, 60]), steps=STEPS)
    def hang(self, seconds, steps):
        self.job.hang(seconds)
        self.changed(steps)

    @rule(useless=st.booleans(), steps=st.integers(1, 16))
    def spoil_plans(self, useless, steps):
        self.job.directed_penalty_ms = 2000 * useless
        self.changed(steps)

    @rule(between_writes=st.booleans(), steps=STEPS)
    def crash(self, between_writes, steps):
        self.job.crash_at_next_write = between_writes
        self.job.restart_operator()
        self.job.steps_lost_to_plan = 0  # it must measure afresh
        self.job.run(steps)

    @rule(brake=st.none() | st.sampled_from(BRAKES), steps=STEPS)
    def set_brake(self, brake, steps):
        job, answer = self.job, {"guard firing": "Series", "guard unknown": "Unknown"}.get(brake)
        job.brake = brake
        job.annotate(PAUSED_ANNOTATION, str(brake == "job paused"))
        job.cluster_state = job.cluster_state.replace(
            all_paused=brake == "all paused",
            breaker="too much at once" if brake == "breaker" else None,
            guards={"ALERTS": Reading(name="alerts", answer=answer or "Empty")},
        )
        job.run(steps)

    @rule(replan=MODES, evacuate=MODES, steps=STEPS)
    def edit_policy(self, replan, evacuate, steps):
        def rules(mode, remedy):
            budget = {"actions": BUDGETS[remedy], "per": f"{PERIOD.seconds}s"}
            return {"mode": mode, "cooldown": f"{COOLDOWN.seconds}s", "budget": budget}

        self.job.policy = StragglerPolicySpec(
            keep_remediations="1s",
            hang_timeout="30s",
            guards=[{"name": "alerts", "query": "ALERTS"}],
            remedies={
                "replanPipeline": rules(replan, "ReplanPipeline"),
                "evacuate": rules(evacuate, "Evacuate") | {"restartCost": "5s"},
            },
        )
        self.changed(steps)

    @rule(field=st.sampled_from(["approved", "rejected"]), steps=STEPS)
    def answer(self, field, steps):
        self.job.answer(**{field: True})
        self.job.run(steps)

    @rule()
    def undo_everything(self):
        job, brake = self.job, self.job.brake
        self.set_brake("all paused", 0)
        job.annotate(REVERT_ANNOTATION, ",".join(r.metadata.name for r in job.remediations))
        job.run(2)
        assert not any(r.phase.in_force for r in job.remediations)
        assert (job.order, job.delegated, job.status.avoided_nodes) == (job.own_order, (), ())
        self.set_brake(brake, 0)

    def teardown(self):
        if hasattr(self, "job"):
            self.undo_everything()
            (story,) = play(entries.read(io.BytesIO(self.job.recording())), [None])
            assert (story.dry_run, story.differs_at) == (False, None)


TestPolicy = PolicyMachine.TestCase
TestPolicy.settings = settings(max_examples=10, stateful_step_count=14)
