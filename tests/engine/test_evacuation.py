from datetime import timedelta

import pytest

from paceline.api.job import EVACUATE_ANNOTATION, PAUSED_ANNOTATION
from paceline.api.policy import StragglerPolicySpec
from paceline.client.story import story
from paceline.client.view import JobView
from paceline.remedies.evacuate import Request
from paceline.wire.records import Checkpoint
from paceline.workload import phases
from simulation import PipelineJob


class SavingJob(PipelineJob):
    def __init__(self, spare_nodes=2, saves=True):
        super().__init__()
        rules = {"mode": "Auto", "restartCost": "10s", "checkpointTimeout": "20s"}
        self.policy = StragglerPolicySpec(hang_timeout="30s", remedies={"evacuate": rules})
        self.cluster_state = self.cluster_state.replace(spare_nodes=spare_nodes)
        self.answers = [Checkpoint() if saves else None] * 4
        self.run(14)

    @property
    def last(self):
        return self.remediations[-1]

    def until_asked(self):
        self.slow_down([1], 2)
        return self.run_until(lambda: self.phases == ["Applying"])

    def save(self, ranks, error=""):
        for rank in ranks:
            self.answers[rank] = Checkpoint(request="llama-r1", after_step=self.step, error=error)
        return self.run(1)


def test_it_waits_until_the_fault_has_cost_a_restart_and_then_for_every_rank():
    job = SavingJob().until_asked()
    (finding,), healthy_ms = job.status.findings, job.status.baseline.step_ms
    lost_s = (job.now - finding.began).total_seconds() * (1 - healthy_ms / job.step_ms)
    assert lost_s == pytest.approx(10, abs=1.5)

    assert job.save(range(3)).status.attempt == 1
    status = job.save([3]).status
    assert (status.attempt, status.restarts, status.avoided_nodes) == (2, 0, ("node-1",))
    assert job.run(16).phases == ["Active"]


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        (lambda job: job.save([0], "disk full"), "CheckpointFailed"),
        (lambda job: job.run(16), "CheckpointTimedOut"),
        (lambda job: job.annotate(PAUSED_ANNOTATION, "true"), "Paused"),
        (lambda job: job.recover(), "CauseGone"),
    ],
)
def test_without_its_checkpoint_the_job_trains_on(trouble, reason):
    job = SavingJob().until_asked()
    trouble(job)
    job.run(8)

    assert (job.remediations[0].status.reason, job.status.attempt) == (reason, 1)
    assert not job.last.phase.in_force


def test_a_hung_job_is_not_asked_and_the_proposal_states_the_loss():
    job = SavingJob().hang(40)

    proposal = job.remediations[0].spec.proposal
    assert (proposal.evacuation.nodes, proposal.evacuation.checkpoint) == (("node-2",), False)
    assert "A hung job cannot save one, so all work since its own last is lost" in proposal.summary
    assert job.status.attempt == 2


def test_with_no_spare_node_it_says_so():
    job = SavingJob(spare_nodes=0)
    job.slow_down([1], 2)

    assert job.run(20).remediations == []
    assert "no spare node with room could stand in for node-1" in job.status.decisions[-1].message


def test_an_earlier_move_does_not_hide_why_there_is_no_second():
    job = SavingJob().until_asked().save(range(4)).run(16)
    job.cluster_state = job.cluster_state.replace(spare_nodes=0)
    job.slow_down([3], 2)

    view = JobView(job.run(20).job, None, job.now, tuple(job.remediations))
    assert job.phases == ["Active"]
    assert any(text.startswith("Evacuate is not tried: no spare") for _, text in story(view))


def test_a_move_that_gains_nothing_frees_the_node():
    job = SavingJob(saves=False)
    job.faults_follow = True
    job.slow_down([1], 2)

    job.run_until(lambda: job.phases == ["Reverted"], limit=60).run(20)

    assert (job.phases, job.status.attempt, job.status.avoided_nodes) == (["Reverted"], 2, ())


def test_a_slow_link_is_repaired_in_place_and_the_job_is_not_moved():
    job = SavingJob()
    job.delay(2, 60)

    assert [(r.spec.remedy, r.phase) for r in job.run(50).remediations] == [
        ("ReplanPipeline", "Active")
    ]


@pytest.mark.parametrize("phase", ["Applying", "Verifying"])
def test_a_hang_ends_a_trial_and_the_job_is_moved(phase):
    job = SavingJob()
    job.delay(1, 60)
    job.run_until(lambda: job.phases == [phase]).hang(60)

    assert (job.phases[0], job.remediations[0].reason) == ("Inconclusive", "JobHangs")
    assert (job.status.evacuations, job.status.avoided_nodes) == (1, ("node-2",))


def test_an_evacuation_is_credited_for_an_hour():
    job = SavingJob().until_asked().save(range(4)).run(20)
    share = job.status.time_account.winning
    assert share > 0.5

    for account in job.status.time_account, job.run(1).status.time_account:
        won_s = account.at(job.now + timedelta(days=30)).won_seconds
        assert won_s == pytest.approx(share * 3600, rel=0.01)
        job.now += timedelta(hours=2)
    assert job.run(2).status.time_account.winning == 0


def ask_to_leave(job, node):
    job.annotate(EVACUATE_ANNOTATION, Request((node,), job.now).text)
    return job.run(2)


def test_an_evacuation_by_hand_needs_no_fault_and_happens_once():
    job = ask_to_leave(SavingJob(), "node-2").save(range(4)).run(30)

    assert (job.status.attempt, job.status.avoided_nodes) == (2, ("node-2",))
    assert job.phases == ["Active"]


def queued_job():
    job = SavingJob()
    job.cluster_state = job.cluster_state.replace(is_queued=True)
    return job


def test_a_slow_job_keeps_its_place_in_a_queue_until_someone_says_otherwise():
    job = queued_job()
    job.slow_down([1], 2)

    assert job.run(40).remediations == []
    assert "place in Kueue's queue" in job.why_not("Evacuate")
    assert "back of Kueue's queue" in ask_to_leave(job, "node-1").last.spec.proposal.summary


def test_a_hung_job_has_nothing_to_lose_in_a_queue():
    assert queued_job().hang(60).status.avoided_nodes == ("node-2",)


def test_a_job_that_goes_back_to_its_queue_loses_its_remedies_and_its_findings():
    job = SavingJob()
    job.delay(2, 60)
    job.run_until(lambda: job.phases == ["Active"])
    suspended = {"metadata": {}, "spec": {"suspend": True}}

    job.job = job.job.replace(status=phases.observe(job.job, suspended, [], job.now))
    job.reconcile()

    assert (job.phases, job.status.findings, job.status.attempt) == (["Withdrawn"], (), 1)
    assert job.engine.store.step_ms == ()


def test_an_evacuation_by_hand_waits_for_a_spare_node_and_for_a_pause():
    job = ask_to_leave(SavingJob(spare_nodes=0), "node-2")
    assert not job.remediations

    job.annotate(PAUSED_ANNOTATION, "true")
    job.cluster_state = job.cluster_state.replace(spare_nodes=1)
    assert (job.run(2).last.reason, job.status.attempt) == ("Paused", 1)


def test_it_keeps_its_nodes_when_another_remedy_is_needed_while_it_is_verified():
    job = SavingJob().until_asked().save(range(4))
    job.run(8).delay(2, 60)

    assert job.run(40).status.avoided_nodes == ("node-1",)
    assert job.status.health == "Mitigated"
